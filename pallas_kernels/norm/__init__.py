"""Add an update to the residual stream, and normalise the sum."""
