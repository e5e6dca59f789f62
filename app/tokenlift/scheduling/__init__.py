"""The Scheduler's policy: which request runs, when and where. Time is an input, not a clock."""
