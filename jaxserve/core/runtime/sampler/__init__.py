"""The sampler's jitted programs, and the code that launches them."""
