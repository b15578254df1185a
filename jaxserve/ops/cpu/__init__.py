"""Optional native CPU kernels behind `jax.ffi`: their C++ source, its loader and their calls."""
