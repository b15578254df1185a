"""One model on several hosts, which here are processes with CPU devices, over loopback."""

import json
import socket
import sys
import urllib.request
from fractions import Fraction
from unittest import mock

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve.checkpoint import own_rows, tensors
from jaxserve.checkpoint.opening import open_tensors
from jaxserve.checkpoint.quantisation import rounding
from jaxserve.cli.main import main
from tests.helpers.adapters import matrix_shapes, random_adapter, write_adapter
from tests.helpers.processes import ONE_ROW, call, free_port, series, serve, started
from tests.helpers.serving import COUNT, TINY, Served, edited_copy, start_engine
from tests.helpers.speculating import draft_flag
from tests.helpers.training import write_blurred, write_trained

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="uses CPU devices and Gloo"
)
SAMPLED = {"temperature": 0.9, "top_k": 20, "seed": 3, "presence_penalty": 0.5}
REQUESTS = [
    {"prompt": [*range(5, 30)], "temperature": 0},
    {"prompt": [[*range(5, 24)], [7, 8]], **SAMPLED},
    {"prompt": [9], "structured_outputs": {"regex": "[a-m]+ [0-9]{3}"}, **SAMPLED},
    {"prompt": [*range(5, 30)], "temperature": 0, "model": "adapter"},
]


def replies(send):
    fields = {"max_tokens": 8, "logprobs": 0, "return_token_ids": True}
    answers = [send("/v1/completions", body | fields) for body in REQUESTS]
    assert all(isinstance(answer, dict) for answer in answers), answers
    choices = (choice for answer in answers for choice in answer["choices"])
    return [(x["token_ids"], x["logprobs"]["token_logprobs"]) for x in choices]


def assert_same(got, wanted):
    """Gloo adds the devices' parts in another order than one process does."""
    assert got == [(ids, pytest.approx(logprobs, abs=1e-3)) for ids, logprobs in wanted]


def test_two_hosts_answer_as_one_process_does_and_end_when_one_dies(tmp_path):
    model, draft = (
        write("qwen3_moe", tmp_path / write.__name__) for write in (write_trained, write_blurred)
    )
    shapes = {name: shape for name, shape in matrix_shapes(model).items() if "self_attn" in name}
    adapter = write_adapter(tmp_path / "adapter", *random_adapter(shapes))
    options = {"tensor_parallel_size": 4, "max_num_seqs": 2, "max_num_batched_tokens": 4}
    options |= {"quantization": "int8", "draft": draft, "num_speculative_tokens": 1, "hedge": 0}
    options |= {"max_model_len": 512}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--no-adaptive-speculation", "--enable-lora", "--nnodes=2", "--model", str(model)]
    flags += [f"--master-port={free_port()}"]
    options |= {"adaptive_speculation": False, "enable_lora": True}
    only_the_leaders = ["--enable-admin", "--lora-modules", f"adapter={adapter}"]
    with started(tmp_path / "1", "serve.py", *flags, "--node-rank=1", "--headless") as follower:
        engine = start_engine(model, **options, lora_modules=(("adapter", str(adapter)),))
        with Served(engine) as alone:
            wanted = replies(alone.json)
            engine.core.update_weights(draft)
            updated = replies(alone.json)
        assert len({str(ids) for ids, _ in wanted}) == 5
        assert updated != wanted
        with serve(tmp_path / "0", *flags, *only_the_leaders) as (leader, url, _):

            def send(path, body):
                return call(url, path, body)

            assert_same(replies(send), wanted)
            assert send("/sleep?level=2", {}) == {"is_sleeping": True}
            assert send("/wake_up", {}) == {"is_sleeping": False}
            assert_same(replies(send), wanted)
            assert send("/update_weights_from_disk", {"model_path": draft})["success"]
            assert_same(replies(send), updated)
            assert "cannot be swapped" in send("/v1/models/load", {"model": draft})[1]

            body = {"prompt": [5], "max_tokens": 500, "ignore_eos": True, "stream": True}
            with urllib.request.urlopen(
                url + "/v1/completions", json.dumps(body).encode()
            ) as reply:
                reply.readline()
                follower.kill()
                assert b'"error"' in reply.read()
            assert leader.wait(60) == 1


def test_a_drafter_on_the_device_and_stored_kv_on_two_hosts_which_then_stop_together(tmp_path):
    flags = ["--model", TINY, "-tp=2", "-n=2", f"--master-port={free_port()}", "--hedge=1"]
    flags += ["--draft", draft_flag("tiny-dspark"), "--no-adaptive-speculation", "--max-num-seqs=1"]
    flags += ["--num-speculative-tokens=2", "--max-num-batched-tokens=8", "--kv-cache-tokens=64"]
    flags += ["--kv-offloading-size=0.01"]
    prompt, wanted = COUNT["prompt_ids"] + COUNT["output_ids"][:20], COUNT["output_ids"][20:32]
    with (
        started(tmp_path / "1", "serve.py", *flags, "-r=1", "--headless") as follower,
        serve(tmp_path / "0", *flags) as (leader, url, _),
    ):
        body = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
        for _ in range(2):
            (choice,) = call(url, "/v1/completions", body | {"prompt": prompt})["choices"]
            assert choice["token_ids"] == wanted
            call(url, "/v1/completions", body | {"prompt": [7] * 52})  # which evicts the other
        assert series(url, "external_prefix_cache_hits_total") > 0
        assert series(url, "spec_decode_num_accepted_tokens_total") > 0
        follower.terminate()  # it stays for as long as the leader serves
        assert call(url, "/v1/completions", body | {"prompt": prompt})["choices"] == [choice]
        leader.terminate()
        assert (leader.wait(60), follower.wait(60)) == (0, 0)


def test_hosts_that_differ_refuse_to_start_and_say_how(tmp_path):
    path = edited_copy(TINY, tmp_path / "other") / "model.safetensors"
    weights = load_file(path)
    weights["model.norm.weight"][3] *= 2
    save_file(weights, path)
    flags = ["serve.py", *ONE_ROW, "-tp=2", "--nnodes=2", f"--master-port={free_port()}"]
    other = ["--node-rank=1", "--headless", "--model", path.parent, "--seed=4"]
    with (
        started(tmp_path / "0", *flags, "--port=0") as leader,
        started(tmp_path / "1", *flags, *other) as follower,
    ):
        assert (leader.wait(120), follower.wait(120)) == (1, 1)
    for log in ((tmp_path / rank).read_text() for rank in "01"):
        assert "the hosts differ: the weights' digest is" in log
        assert "--seed is None on host 0 and 4 on host 1" in log


def test_llm_in_a_trainer_on_two_processes(tmp_path):
    words = "-m", "tests.helpers.trainer_process", f"127.0.0.1:{free_port()}"
    with (
        started(tmp_path / "0", *words, 0, JAX_NUM_CPU_DEVICES="1") as first,
        started(tmp_path / "1", *words, 1, JAX_NUM_CPU_DEVICES="1") as second,
    ):
        statuses = first.wait(300), second.wait(60)
    assert statuses == (0, 0), [(tmp_path / rank).read_text() for rank in "01"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("serve --nnodes 2", "must be a multiple of --nnodes 2"),
        ("serve -tp 2 -n 2 -r 2 --headless", "--node-rank must be from 0 to 1"),
        ("serve -tp 2 -n 2 -r 1", "--headless goes with"),
        ("serve --headless", "--headless goes with"),
        ("serve -tp 2 -n 2 -dp 2", "excludes --nnodes"),
        ("serve a b -tp 2 -n 2", "takes one model"),
        ("batch -i a -o b -tp 2 -n 2 -r 1", "runs on host 0"),
    ],
)
def test_flags_that_cannot_work(flags, cause, capsys):
    assert main(flags.split()) == 1
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(tmp_path, capsys):
    (tmp_path / "in").write_text('{"prompt": "a"}')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = f"-i {tmp_path}/in -o {tmp_path}/out -tp 2 -n 2 --model {TINY}".split()
        assert main(["batch", *flags, f"--master-port={taken.getsockname()[1]}"]) == 1
    assert "host 0 cannot listen at 127.0.0.1" in capsys.readouterr().err


def test_a_host_reads_and_repacks_only_its_own_rows(tmp_path):
    stored = open_tensors(write_trained("qwen3_moe", tmp_path))
    name, second_half = "model.layers.1.mlp.experts.up_proj.weight", (Fraction(1, 2), Fraction(1))
    whole = stored.read(name, shape := stored.shape(name))
    with (
        own_rows.reading(second_half),
        mock.patch.object(tensors, "read_array", wraps=tensors.read_array) as read,
    ):
        np.testing.assert_array_equal(stored.read(name, shape)[3:], whole[3:])
    assert [each.args[0].split(".")[5] for each in read.call_args_list] == ["3", "4", "5"]

    name, quantising = "model.embed_tokens.weight", rounding.QuantisingTensors(stored, "int8")
    whole = quantising.read(name, shape := stored.shape(name))
    with (
        own_rows.reading(second_half),
        mock.patch.object(np, "fromfile", side_effect=AssertionError),
        mock.patch.object(rounding, "quantise", wraps=rounding.quantise) as quantise,
    ):
        np.testing.assert_array_equal(quantising.read(name, shape).codes[288:], whole.codes[288:])
    assert sum(len(each.args[1]) for each in quantise.call_args_list) < 0.7 * shape[0]
