"""What the server counts, and what the counts mean. It knows neither Ray nor HTTP."""
