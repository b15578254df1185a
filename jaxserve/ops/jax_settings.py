"""Keep the JAX settings of a program that hosts the engine out of the engine's own programs."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def default_jax_settings() -> Iterator[None]:
    """Restore JAX's defaults for this thread alone. Each of our threads that uses JAX enters it."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(False),
        jax.default_matmul_precision(None),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        usual_promotion(),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
    ):
        yield


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Allow the broadcasting and mixed dtypes that the layers use, which a caller may forbid."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
