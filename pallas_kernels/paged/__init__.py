"""Attention of ragged rows of queries over a paged KV pool."""
