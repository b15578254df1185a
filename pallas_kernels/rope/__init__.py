"""QK-norm, RoPE and the write to the KV pool."""
