"""From a hub id or a folder to named arrays."""
