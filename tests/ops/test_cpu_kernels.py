"""The native matmul, its threads, and what happens when it cannot be built."""

import functools
import logging
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.cpu import library
from jaxserve.ops.matrices import CoupledPanels, Panels
from tests.helpers.serving import COUNT, ROOT, generate, need_native_kernels, running


@pytest.fixture(autouse=True)
def native():
    need_native_kernels()


@pytest.mark.parametrize("stored", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize(("depth", "shape"), [(1, (1,)), (67, (3, 33)), (128, (2, 5, 64))])
def test_the_matmul_is_float32s_and_a_row_does_not_depend_on_the_others(stored, depth, shape):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(depth, *shape)).astype(stored)
    panels = Panels.of(jnp.moveaxis(weight, 0, -1), "f4", is_compact=True)
    x = rng.normal(size=(211, depth)).astype("f4")
    whole = np.asarray(panels.product(x))
    np.testing.assert_allclose(whole, np.tensordot(x, weight.astype(float), 1), atol=1e-4)
    for count in range(15):
        padded = np.where(np.arange(211)[:, None] < count, x, 0)
        got = np.asarray(panels.product(padded))
        assert (got[:count] == whole[:count]).all()
        assert not got[count:].any()
    flat = weight.reshape(depth, -1)
    np.testing.assert_array_equal(panels.rows(jnp.arange(flat.shape[1])), flat.T)


def test_the_bfloat16_matmul_rounds_its_inputs_and_sums_in_float32():
    rng = np.random.default_rng(0)
    weight, x = (
        rng.normal(size=(70, 66)).astype(jnp.bfloat16),
        rng.normal(size=(15, 66)).astype("f4"),
    )
    x[-1, 1::2] = 0  # as floats its words are subnormal, yet it is no padding
    panels = CoupledPanels.of(jnp.asarray(weight), jnp.bfloat16)
    wanted = x.astype(jnp.bfloat16).astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(panels.product(jnp.asarray(x), "f4"), wanted, atol=1e-4)
    np.testing.assert_array_equal(panels.rows(jnp.arange(70)), weight)


@pytest.mark.parametrize(("dtype", "kind"), [("bfloat16", CoupledPanels), ("auto", Panels)])
def test_the_bfloat16_dot_product_is_used_only_if_bfloat16_is_asked_for(monkeypatch, dtype, kind):
    monkeypatch.setattr("jaxserve.ops.matrices.has_fast_bfloat16", lambda: True)
    with running(dtype=dtype, max_num_batched_tokens=8) as engine:
        assert generate(engine, COUNT["prompt_ids"]).token_ids == COUNT["output_ids"]
        assert type(engine.core.engine.runner.params["head"]) is kind


def test_weights_are_held_once_as_they_are_stored():
    with running(dtype="auto") as engine:
        runner = engine.core.engine.runner
    assert (runner.ops.attention_name, runner.params["head"].panels.dtype) == (
        "native",
        jnp.bfloat16,
    )
    leaves = jax.tree.leaves(runner.params)
    assert sum(leaf.nbytes for leaf in leaves) < 2.05 * sum(leaf.size for leaf in leaves)


IDLE = """
import time, numpy as np
from jaxserve.ops.cpu import library
from jaxserve.ops.matrices import Panels
assert library.load()
panels = Panels.of(np.ones((640, 64), "f4"), "f4")
panels.product(np.ones((9, 64), "f4")).block_until_ready()
time.sleep(0.2)
before = time.process_time()
time.sleep(0.5)
print(time.process_time() - before)
"""


def test_idle_threads_sleep(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    done = subprocess.run([sys.executable, "-c", IDLE], cwd=ROOT, capture_output=True, text=True)
    assert float(done.stdout) < 0.05, done.stderr


@pytest.mark.parametrize(
    ("compiler", "cause"), [("absent++", "no C++ compiler"), ("false", "failed")]
)
def test_without_a_compiler_it_says_so_once_and_uses_xla(
    tmp_path, monkeypatch, caplog, compiler, cause
):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with (
        mock.patch.object(library, "load_soon", functools.cache(library.load_soon.__wrapped__)),
        caplog.at_level(logging.WARNING),
        running() as engine,
    ):
        assert (
            generate(engine, COUNT["prompt_ids"], max_tokens=3).token_ids == COUNT["output_ids"][:3]
        )
    assert (engine.core.engine.runner.ops.attention_name, caplog.text.count(cause)) == ("xla", 1)


def test_the_library_is_cached_and_a_damaged_one_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "small.cc").write_text('extern "C" int answer() { return 42; }')
    monkeypatch.setattr(library, "SOURCE", tmp_path / "small.cc")
    with mock.patch.object(library, "_compile", wraps=library._compile) as build:
        assert [library._open().answer(), library._open().answer(), build.call_count] == [42, 42, 1]
        (path,) = tmp_path.glob("jaxserve/*")
        start = path.read_bytes()[:999]
        path.unlink()
        path.write_bytes(start)
        assert [library._open().answer(), build.call_count] == [42, 2]


FP8_TESTS = [
    "test_a_pool_gets_the_nearest_value_and_a_bad_value_spoils_only_its_key",
    "test_attention_reads_an_fp8_pool_as_its_values",
]
CPU_INFO = Path("/proc/cpuinfo")
# Turning off an extension that this CPU lacks would build the same library again.
EXTENSIONS = CPU_INFO.read_text().split() if CPU_INFO.exists() else []
NARROWER = [f"-mno-{name}" for name in ("avx512f", "avx") if name in EXTENSIONS]


@pytest.mark.parametrize("flag", NARROWER)
def test_narrower_vectors_give_the_same(monkeypatch, flag):
    monkeypatch.setenv("CXX", f"c++ {flag}")
    files = [__file__, ROOT / "tests" / "pallas_kernels" / "test_paged_attention.py"]
    files += [ROOT / "tests" / "ops" / "test_quantised_matmul.py"]
    files += [ROOT / "tests" / "ops" / "test_operations.py"]
    files += [f"{files[1].with_name('test_quantised.py')}::{name}" for name in FP8_TESTS]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *files,
        "-k",
        "(matmul or native) and not invariant",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout
