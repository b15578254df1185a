"""Attention over whole, unpadded rows that lie end to end."""
