"""GGUF files, read as if they were checkpoints of transformers."""
