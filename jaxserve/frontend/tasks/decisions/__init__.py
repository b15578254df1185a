"""Questions to a decision model: their media, their prompts and their answers."""
