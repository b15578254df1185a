import collections
import gc
import math
import os
import random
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

from jaxserve.core.runtime.compiling.warmup import enable_compile_cache  # noqa: E402
from pallas_kernels.backends import BACKENDS, installed_backends  # noqa: E402
from tests.helpers.serving import Served, start_engine  # noqa: E402

enable_compile_cache()


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="thin out the slowest tests, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sample"):
        return
    left_out = {item for item in items if item.get_closest_marker("long")}
    sweeps = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep"):
            sweeps[item.nodeid.partition("[")[0]].append(item)
    for name, cases in sweeps.items():
        left_out |= set(cases) - set(random.Random(name).sample(cases, math.ceil(len(cases) / 4)))
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA card")
    for backend in {*BACKENDS} - {*installed_backends()}:
        if item.get_closest_marker(backend):
            pytest.skip(f"jax {jax.__version__} cannot run the {backend} kernels")


@pytest.fixture(scope="module", autouse=True)
def forget_programs():
    """Each compiled program takes memory mappings, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="session")
def shared_tiny():
    with Served(start_engine(warm=True, all_buckets=True)) as served:
        yield served


@pytest.fixture
def tiny(shared_tiny):
    """tiny-qwen3 behind HTTP. Every test that uses it also proves that it leaked nothing."""
    with shared_tiny.audited():
        yield shared_tiny
