"""The sampler's search for a top-k or top-p cutoff, without a sort."""
