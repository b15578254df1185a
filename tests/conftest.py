import gc
import importlib.metadata
import os
import shutil
from pathlib import Path

# Compiling is most of the tests' time, and tiny models run quickly enough without optimisation.
QUICK_COMPILE_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_llvm_disable_expensive_passes=true",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # a flag that XLA has dropped aborts
    QUICK_COMPILE_FLAGS.append("--xla_cpu_use_fusion_emitters=false")

if not shutil.which("nvidia-smi"):
    # Without a card, the GPU compiler plugin that the tests install fails noisily when probed.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILE_FLAGS))
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin beside the other worker
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))

import jax  # noqa: E402
import pytest  # noqa: E402

pytest.register_assert_rewrite("tests.helpers.serving")

from jaxserve.core.runtime.compiling.warmup import enable_compile_cache  # noqa: E402
from tests.helpers import skips  # noqa: E402
from tests.helpers.serving import Served, optimised_sampler, start_engine  # noqa: E402

enable_compile_cache()
gc.set_threshold(100_000)  # tracing makes many objects and few cycles

FOLDERS_OF_QUICK_FILES = ("tests/checkpoint/", "tests/frontend/protocols/", "tests/text/")


def pytest_configure(config):
    config.pluginmanager.register(skips)


def pytest_collection_modifyitems(items):
    """Run the quick files last, so that no worker waits long for the other's last file."""
    items.sort(key=lambda item: item.nodeid.startswith(FOLDERS_OF_QUICK_FILES))


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, which engines and tests call often."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def forget_programs():
    """Each compiled program takes memory mappings, and Linux allows a process only 65,530."""
    yield
    jax.clear_caches()
    gc.collect()


@pytest.fixture(scope="session")
def shared_tiny():
    with optimised_sampler():
        engine = start_engine(warm=True, all_buckets=True)
    with Served(engine) as served:
        yield served


@pytest.fixture
def tiny(shared_tiny):
    """tiny-qwen3 behind HTTP. Every test that uses it also proves that it leaked nothing."""
    with shared_tiny.audited():
        yield shared_tiny
