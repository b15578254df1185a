"""The engine's layers as a function that a trainer can differentiate."""
