"""Batch jobs on data sets: one column holds the prompts, and the output adds the answers."""
