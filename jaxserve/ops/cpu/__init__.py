"""Optional native kernels for the CPU, behind `jax.ffi`: one C++ file, its loader and its calls."""
