"""Command lines that were written for `vllm serve`."""

import shlex
from unittest import mock

import pytest

from jaxserve.cli import serve
from jaxserve.cli.engine_flags import engine_config
from jaxserve.cli.main import main
from jaxserve.config import VERSION, EngineConfig


def parsed(line):
    with mock.patch.object(serve, "run", return_value=0) as run:
        assert main(["serve", *shlex.split(line)]) == 0
    (args,) = run.call_args.args
    return args


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "a_b -tp 2 --max_model_len=32k --max-num-batched-tokens 2K",
            {"tensor_parallel_size": 2, "max_model_len": 32_000, "max_num_batched_tokens": 2048},
        ),
        ("--enable-auto-tool-choice --tool-call-parser hermes a_b --reasoning-parser qwen3", {}),
        ("--trust-remote-code a_b --enable-chunked-prefill --enable-prefix-caching -pp 1", {}),
        (
            "a_b -q awq_marlin --dtype bf16 --max-model-len -1 --seed -3",
            {"dtype": "bfloat16", "seed": -3},
        ),
        (
            """a_b --speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""",
            {"draft": "ngram", "num_speculative_tokens": 4},
        ),
        ("a_b --speculative_config.model c_d --speculative-config.method dflash", {"draft": "c_d"}),
        (
            """a_b --hf_overrides '{"classifier_from_token": ["no", "yes"]}'""",
            {"task": "score"},
        ),
    ],
)
def test_a_line_is_read_as_ours(line, wanted):
    assert engine_config(parsed(line)) == EngineConfig("a_b", **wanted)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_its_file(tmp_path, encoding):
    lines = [
        "model: é",
        "port: 1",
        "max_model_len: 8k",
        "enable-prefix-caching: false",
        "enable-admin: false",
    ]
    lines += [
        "trust-remote-code: true",
        "speculative-config: {method: ngram}",
        "allowed-origins: ['http://[::1]:3', 'https://a']",
    ]
    (path := tmp_path / "a.yaml").write_text("\r\n".join(lines), encoding)
    args = parsed(f"--port 2 --config {path}")
    assert engine_config(args) == EngineConfig(
        "é", max_model_len=8000, enable_prefix_caching=False, draft="ngram"
    )
    assert (args.port, args.allowed_origins) == (2, [["http://[::1]:3"], ["https://a"]])
    args = parsed(f"b --config {path} --max-model-len auto -sc.num_speculative_tokens 7 -O3")
    assert engine_config(args) == EngineConfig(
        "b", enable_prefix_caching=False, draft="ngram", num_speculative_tokens=7
    )
    path.write_text("api-key: [a, b]")
    assert main(["serve", "--config", str(path)]) == 1


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--dtype half", "use bfloat16"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("--rope-scaling {}", "edit config.json"),
        ("--generation-config vllm", "send sampling fields"),
        ("""--speculative-config '{"method": "eagle3", "model": "a"}'""", "use ngram"),
        ("--speculative-config {", "is not valid JSON"),
        ("--config absent.yaml", "cannot read --config"),
        ("--config", "needs a file"),
        ("--model a --api-key b c", "a flag takes one value"),
        ("-sc.method draft_model", "needs a model"),
        ("--limit-mm-per-prompt.image [1", "cannot read the value"),
    ],
)
def test_what_we_lack_is_refused_with_the_nearest(capsys, line, advice):
    assert main(["serve", *shlex.split(line)]) == 1
    assert advice in capsys.readouterr().err


def test_a_model_is_not_taken_for_an_origin(capsys):
    with pytest.raises(SystemExit):
        parsed("--allowed-origins * a/b")
    assert "a/b is neither" in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_the_version(capsys, command):
    with pytest.raises(SystemExit):
        main([*command, "--version"])
    assert capsys.readouterr().out == f"jaxserve {VERSION}\n"
