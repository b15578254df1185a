"""The choice of a backend, and the whole engine on each one's kernels."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from jaxserve.cli.main import main
from jaxserve.errors import StartError
from pallas_kernels import backends
from tests.core.speculation.test_speculation import HEDGED
from tests.helpers.kernels import EACH_BACKEND
from tests.helpers.serving import EXPECTED, ROOT, TINY, generate, running, start_engine
from tests.helpers.speculating import draft_flag, recorded_rounds


@pytest.mark.parametrize(
    ("installed", "wanted", "chosen"),
    [
        (["triton", "mosaic"], "auto", "triton"),
        (["triton", "mosaic"], "mosaic", "mosaic"),
        (["mosaic"], "auto", "mosaic"),
    ],
)
def test_auto_takes_triton_where_jax_has_it(installed, wanted, chosen):
    with mock.patch.object(backends, "installed_backends", return_value=installed):
        assert backends.choose_backend(wanted) == chosen


@pytest.mark.parametrize(
    ("installed", "wanted", "remedy"),
    [
        ("mosaic", "triton", "choose mosaic, or install a jax before 0.12.2"),
        ("triton", "mosaic", "choose triton, or install jax 0.12.1 or newer"),
    ],
)
def test_a_backend_that_jax_lacks_stops_the_start(tmp_path, capsys, installed, wanted, remedy):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}')
    files = "-i", str(tmp_path / "in.jsonl"), "-o", str(tmp_path / "out.jsonl")
    with mock.patch.object(backends, "installed_backends", return_value=[installed]):
        assert main(["batch", "--model", str(TINY), "--gpu-kernels", wanted, *files]) == 1
    assert f"error: --gpu-kernels {wanted}: jax" in (message := capsys.readouterr().err)
    assert remedy in message


def test_every_installed_backend_has_every_kernel():
    for backend in backends.installed_backends():
        assert all(callable(backends.load_kernel(name, backend)) for name in backends._FOLDERS)


def test_an_engine_on_a_cpu_imports_no_backend():
    code = f"""
import sys
from tests.helpers.serving import generate, running
with running(native_kernels=False) as engine:
    generate(engine, [1, 2], max_tokens=1)
print([name for name in sys.modules if name.endswith({backends.BACKENDS}) and "pallas_k" in name])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr


@pytest.mark.mosaic
def test_mosaic_is_not_interpreted_on_several_devices():
    with pytest.raises(StartError, match="interpreter runs on one device"):
        start_engine(attention_backend="pallas", gpu_kernels="mosaic", tensor_parallel_size=2)


def interpreting(backend, **options):
    options |= {"attention_backend": "pallas", "gpu_kernels": backend, "max_model_len": 128}
    return running(max_num_seqs=1, **options)


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_the_engine_gives_the_reference_tokens(backend):
    case = min(EXPECTED, key=lambda case: len(case["prompt_ids"] + case["output_ids"]))
    with interpreting(backend, all_buckets=backend == "mosaic") as engine:
        assert engine.core.engine.runner.ops.gpu_kernels == backend
        reply = generate(engine, case["prompt_ids"], logprobs=0)
    assert reply.token_ids == case["output_ids"]
    np.testing.assert_allclose(reply.logprobs.values, case["output_logprobs"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", EACH_BACKEND)
def test_so_it_does_with_a_drafter_and_a_hedge(backend):
    options = {"draft": draft_flag("tiny-dspark"), "hedge": 3, "num_speculative_tokens": 7}
    with interpreting(backend, adaptive_speculation=False, **options) as engine:
        with recorded_rounds(engine) as rounds:
            reply = generate(engine, HEDGED["prompt_ids"], max_tokens=12)
        assert reply.token_ids == HEDGED["output_ids"][:12]
    first_row, first_result = rounds[0]
    assert first_row.chains[0] == HEDGED["drafters"]["tiny-dspark"][0]["drafts"]
    assert first_result.winner == 1
