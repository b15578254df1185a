"""Drafters, and the choice of drafts by their cost.

A drafter can be as wrong as it likes: only speed depends on it. The verifier is in `sampling`.
"""
