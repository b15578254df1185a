"""The HTTP server: routes, keys, limits, logs and the chat page."""
