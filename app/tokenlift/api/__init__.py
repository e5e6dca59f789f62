"""The HTTP server: routes, keys, bodies and server-sent events, in front of the frontend."""
