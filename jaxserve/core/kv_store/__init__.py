"""Cached KV beyond the device: in host memory, and in a folder that outlasts the process."""
