"""`jaxserve convert`, and the checkpoints that it writes."""

import hashlib
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve.checkpoint.converted import OrbaxFolder
from jaxserve.cli.main import main
from jaxserve.errors import StartError
from tests.frontend.tasks.test_decisions import ROUTE, distance, start
from tests.helpers.media_cases import decision_body
from tests.helpers.random_qwen3_5 import TINY_D3
from tests.helpers.serving import COUNT, DATA, TINY, edited_copy, generate, running, start_engine


def convert(source, output):
    return main(["convert", "--model", str(source), "--output", str(output)])


def test_a_converted_model_stands_alone_and_gives_the_same_bits(tmp_path):
    source = edited_copy(TINY, tmp_path / "source")
    (source / "LICENSE.txt").write_text("terms")
    assert convert(source, tmp_path / "out") == 0
    shutil.rmtree(source)
    moved, replies = (tmp_path / "out").rename(tmp_path / "moved"), []
    for model in (TINY, moved):
        with running(model) as engine:
            reply = generate(engine, COUNT["prompt_ids"], logprobs=2)
            replies.append((reply.text, reply.logprobs, engine.text.chat.template.source))
    assert replies[0] == replies[1]
    record = json.loads((moved / "jaxserve.json").read_bytes())
    digest = hashlib.sha256((TINY / "model.safetensors").read_bytes()).hexdigest()
    assert (record["format_version"], record["source_sha256"]["model.safetensors"]) == (1, digest)
    assert (moved / "LICENSE.txt").read_text() == "terms"

    with pytest.raises(StartError, match="format_version 2"):
        start_engine(edited_copy(moved, tmp_path / "newer", "jaxserve.json", format_version=2))
    largest = max(
        filter(lambda p: p.is_file(), moved.glob("weights/**/*")), key=lambda p: p.stat().st_size
    )
    largest.write_bytes(largest.read_bytes()[:999])
    with pytest.raises(StartError, match="damaged"):
        start_engine(moved)


def test_a_decision_model_keeps_its_readout_and_its_name(tmp_path):
    assert convert(TINY_D3, tmp_path / "out") == 0
    with start(tmp_path / "out") as served:
        reply = served.json(ROUTE, decision_body("text"))
    assert (reply["model"], distance(reply, "text") < 1e-4) == ("tiny-d3", True)


def test_format_1_still_opens():
    """The stored folder is a drafter's config with two tensors. Never regenerate it."""
    stored = OrbaxFolder(DATA / "format-1")
    wanted = load_file(TINY.parent / "tiny-dflash" / "model.safetensors")
    assert stored.names() == {"norm.weight", "layers.0.self_attn.k_norm.weight"}
    for name in stored.names():
        np.testing.assert_array_equal(
            stored.read(name, wanted[name].shape), wanted[name], strict=True
        )


def test_a_failure_leaves_nothing_and_overwrites_nothing(tmp_path, capsys):
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left")):
        assert convert(TINY, tmp_path / "out") == 1
    assert ("No space left" in capsys.readouterr().err, [*tmp_path.iterdir()]) == (True, [])
    (tmp_path / "precious").touch()
    assert (convert(TINY, tmp_path), "exists" in capsys.readouterr().err) == (1, True)
