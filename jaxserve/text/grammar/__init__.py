"""Constrains a reply to a grammar, with llguidance."""
