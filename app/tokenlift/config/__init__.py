"""The settings, and what resolves each `auto` against the model and the machine."""
