"""One request in, events out. Nothing here knows HTTP, or which API the client speaks."""
