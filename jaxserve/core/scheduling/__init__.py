"""Chooses the requests that run in the next step, and gives them slots and KV pages."""
