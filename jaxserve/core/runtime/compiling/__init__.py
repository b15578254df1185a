"""Compiles every program before the first request, and moves arrays to and from them."""
