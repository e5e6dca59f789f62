"""The APIs that generate text. Each turns its body into a request, and events into its reply."""
