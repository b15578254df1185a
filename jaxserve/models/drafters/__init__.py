"""Drafters that read the target's hidden states, and the model that joins one to its target."""
