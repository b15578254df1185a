"""Pure array functions from logits to tokens.

Axes: S slots, R rows, N nodes, C chains, K drafts in a chain, V vocabulary.
"""
