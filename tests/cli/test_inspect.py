"""`jaxserve inspect` on local files. tests/checkpoint/test_hub.py has it on a hub."""

import json
import re
from unittest import mock

import jax
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint import tensors
from jaxserve.cli.main import main
from jaxserve.core.loading import capacity
from tests.checkpoint.test_published import write_published
from tests.helpers.families import write_family
from tests.helpers.published_shapes import PUBLISHED
from tests.helpers.retrieval import write_retriever
from tests.helpers.serving import TINY, edited_copy, running


@pytest.fixture
def inspect(capsys):
    def run(*words):
        with mock.patch.object(tensors, "read_array", side_effect=AssertionError):
            status = main(["inspect", *map(str, words)])
        lines = (line.partition(":") for line in capsys.readouterr().out.splitlines())
        return status, {label: text.strip() for label, _, text in lines}

    return run


def test_its_sizes_are_those_of_the_engine(inspect):
    status, lines = inspect(TINY, "--dtype", "float32", "--kv-cache-tokens", "160")
    with running(dtype="float32", kv_cache_tokens=160, max_model_len=160) as engine:
        runner = engine.core.engine.runner
        weights, pools = (
            sum(array.nbytes for array in jax.tree.leaves(tree))
            for tree in (runner.params, runner.state.pools)
        )
    assert (status, lines["Loads"]) == (0, "yes")
    assert lines["Weights"] == f"{weights / 1024:.1f} KiB"
    assert lines["KV cache"] == f"{pools / 160 / 1024:.1f} KiB a token"
    assert lines["Fits"].startswith("yes, with a window of 160 tokens")


def test_each_kind_of_cache_is_named(inspect, tmp_path):
    for name, words in [("lfm2", "a request, for recurrent"), ("gemma3", "of the last 24, in")]:
        assert words in inspect(write_family(name, tmp_path / name))[1]["KV cache"]
    lines = inspect(write_retriever("bert", tmp_path / "bert"))[1]
    assert (lines["KV cache"], lines["Model"].endswith("it embeds")) == ("none", True)


def test_it_says_what_is_lacking(inspect, tmp_path):
    path = write_family("olmo2", tmp_path) / "model.safetensors"
    save_file({k: v for k, v in load_file(path).items() if k != "model.norm.weight"}, path)
    assert inspect(tmp_path) == (
        1,
        {"Loads": f"no: tensor model.norm.weight is missing from {tmp_path}"},
    )
    write_family("olmo2", tmp_path, architectures=["NemotronHForCausalLM"])
    assert inspect(tmp_path)[1]["Loads"].endswith("lacks Mamba's layers")
    assert inspect(tmp_path / "absent") == (1, {})


def test_a_model_that_is_too_large_is_weighed_and_told_what_would_fit(inspect, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["granite-3.1-1b-a400m"]))
    with mock.patch.object(capacity, "free_bytes", return_value=int(1.6 * 2**30)):
        status, lines = inspect(tmp_path)
    assert (status, lines["Weights"]) == (1, "2.7 GiB")
    assert lines["Loads"].startswith("config.json is supported, but")
    assert lines["Fits"].startswith("no: the weights alone")
    assert re.search(
        r"int8 .* do not fit\. .*int4 the weights take \S+ MiB, and fit$", lines["Fits"]
    )


@pytest.mark.parametrize("settings", [{"fmt": "float8_e4m3fn"}, {"scale_fmt": "ue8m0"}])
def test_fp8_as_minimax_and_deepseek_describe_it(tmp_path, settings):
    assert main(["inspect", str(write_published("fp8-fine", tmp_path, **settings))]) == 0


def test_a_quantised_config_alone_gives_its_own_type_and_no_warning(inspect, tmp_path):
    (write_published("gptq-4", tmp_path) / "model.safetensors").unlink()
    with mock.patch("logging.Logger.handle") as handle:
        assert re.fullmatch(r"about \S+ KiB, in int4", inspect(tmp_path)[1]["Weights"])
    assert not handle.called


def test_an_encoder_ignores_the_settings_of_a_head_that_it_lacks(inspect, tmp_path):
    model = write_retriever("modernbert", tmp_path / "a")
    edited = edited_copy(model, tmp_path / "b", "config.json", classifier_activation="silu")
    assert inspect(edited)[1]["Loads"] == "yes"
