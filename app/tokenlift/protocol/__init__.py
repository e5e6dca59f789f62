"""The plain data that crosses a process boundary."""
