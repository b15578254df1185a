"""Flax models and their weight maps.

Axes: T tokens, R rows, E hidden size, V vocabulary, and those of `pallas_kernels`.
"""
