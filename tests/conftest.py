import os
import shutil
from pathlib import Path

# Without a card, the GPU compiler plugin that the tests install fails noisily when probed.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))

import jax
import pytest

pytest.register_assert_rewrite("tests.helpers.serving")

from tests.helpers.serving import Served, start_engine  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA card")


@pytest.fixture(scope="session")
def shared_tiny():
    with Served(start_engine(warm=True, all_buckets=True)) as served:
        yield served


@pytest.fixture
def tiny(shared_tiny):
    """tiny-qwen3 behind HTTP. Every test that uses it also proves that it leaked nothing."""
    with shared_tiny.audited():
        yield shared_tiny
