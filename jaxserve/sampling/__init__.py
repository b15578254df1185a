"""Pure array functions from logits to tokens. Axes: S slots, R rows, V vocabulary."""
