"""All jit, donation, buckets and warm-up."""
