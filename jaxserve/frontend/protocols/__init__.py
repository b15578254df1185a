"""The APIs' request bodies and replies, apart from HTTP."""
