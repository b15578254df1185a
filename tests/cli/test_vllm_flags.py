"""Command lines that were written for `vllm serve`."""

import argparse
import dataclasses
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from jaxserve.cli import serve, vllm_flags
from jaxserve.cli.engine_flags import engine_config
from jaxserve.cli.main import main
from jaxserve.cli.model_set import model_set
from jaxserve.config import VERSION, EngineConfig
from jaxserve.frontend.server.options import ServerOptions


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
        ("a_b -sc.method mtp", {"draft": "mtp"}),
        ("a_b -sc.method qwen3_next_mtp", {"draft": "mtp"}),
        ("a_b -sc.method mtp -sc.model c_d", {"draft": "c_d"}),
        ("a_b -sc.method eagle3 -sc.model c_d", {"draft": "c_d"}),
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
    path.write_text("host: [a, b]")
    assert main(["serve", "--config", str(path)]) == 1


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("--dtype half", "use bfloat16"),
        ("-pp 2", "use --tensor-parallel-size"),
        ("--rope-scaling {}", "edit config.json"),
        ("--ssl-cert-reqs 2", "at a proxy"),
        ("""--speculative-config '{"method": "medusa", "model": "a"}'""", "use ngram"),
        ("--speculative-config {", "is not valid JSON"),
        ("--config absent.yaml", "cannot read --config"),
        ("--config", "needs a file"),
        ("--model a b", "a flag takes one value"),
        ("-sc.method draft_model", "needs a model"),
        ("--limit-mm-per-prompt.image [1", "cannot read the value"),
        ("""--hf-overrides '{"matryoshka_dimensions": [256]}'""", "matryoshka_dimensions"),
        ("--tool-parser-plugin a.py", "found from the checkpoint"),
    ],
)
def test_what_we_lack_is_refused_with_the_nearest(capsys, line, advice):
    assert main(["serve", *shlex.split(line)]) == 1
    assert advice in capsys.readouterr().err


# The flags that are passed over, by the reason for which none can change a result or a limit.
HARMLESS = {
    "it is always on": """enable-auto-tool-choice enable-chunked-prefill enable-reasoning
        async-scheduling enable-prompt-tokens-details enable-sleep-mode enable-request-id-headers
        enable-tokenizer-info-endpoint""",
    "the checkpoint tells it": "tool-call-parser reasoning-parser trust-remote-code",
    "it tunes how vLLM computes the same reply": """enforce-eager enable-expert-parallel -O0 -O1
        -O2 -O3 disable-custom-all-reduce fully-sharded-loras disable-cascade-attn swap-space
        disable-hybrid-kv-cache-manager disable-frontend-multiprocessing block-size
        compilation-config distributed-executor-backend max-seq-len-to-capture mm-encoder-tp-mode
        mm-processor-cache-type mm-processor-cache-gb max-cudagraph-capture-size mamba-cache-mode
        max-cpu-loras guided-decoding-backend cuda-graph-sizes stream-interval api-server-count
        max-parallel-loading-workers long-prefill-token-threshold prefix-caching-hash-algo""",
    "it is about a log or a page that we lack": """disable-log-requests disable-log-stats
        enable-log-requests disable-fastapi-docs use-tqdm-on-load enable-server-load-tracking
        uvicorn-log-level max-log-len""",
}
# A value that is not the default, for each flag that takes neither a number nor a choice.
SAMPLES = {
    "--hedge": "1 --draft ngram",
    "--num-speculative-tokens": "3 --draft ngram",
    "--gpu-memory-utilization": "0.5",
    "--max-logprobs": "0",
    "--lora-modules": "a=b --enable-lora",
    "--limit-mm-per-prompt": """'{"image": 0}'""",
    "--speculative-config": """'{"method": "ngram"}'""",
    "--hf-overrides": """'{"classifier_from_token": ["no", "yes"]}'""",
    "--allowed-origins": "https://a",
    "--admin-key": "k --enable-admin",
    "--ssl-keyfile": "k --ssl-certfile c",
    "--kv-cache-dir-size": "1 --kv-cache-dir d",
    "--default-chat-template-kwargs": """'{"a": 1}'""",
    "--override-generation-config": """'{"top_k": 1}'""",
    "--models": """'[["model", ["a"]]]'""",
    "--max-loaded-models": "1",
    "--nnodes": "2 --tensor-parallel-size 2",
    "--node-rank": "1 --nnodes 2 --tensor-parallel-size 2",
}


def settings(line):
    """All that `serve` acts on."""
    args = parsed(line)
    runner, args.runner = args.runner, "auto"  # which may ask the hub
    return model_set(args), serve.server_options(args), runner, args.headless


def test_every_accepted_flag_has_an_effect_or_a_reason():
    idle = [*vllm_flags._IDLE_SWITCHES, *vllm_flags._IDLE_OPTIONS]
    assert sorted(idle) == sorted(" ".join(HARMLESS.values()).split())
    serve.add_arguments(parser := argparse.ArgumentParser(add_help=False))
    lines = {f"--hf-overrides {SAMPLES['--hf-overrides']}"}
    for action in parser._actions:
        flag, *opposite = action.option_strings or ["--config"]
        if flag in ("--config", "--version"):
            continue
        if action.nargs == 0:
            lines.add(opposite[0] if action.default else flag)
        else:
            choices = [each for each in action.choices or () if each != action.default]
            lines.add(f"{flag} {SAMPLES.get(flag) or next(iter(choices), 2048)}")
    for line in lines:
        flag, *rest = re.split(" (?=--)", line)
        rest += ["--draft ngram"] * ("speculation" in flag)
        models = "a b" * ("max-loaded" in flag)
        assert settings(" ".join([models, flag, *rest])) != settings(" ".join([models, *rest])), (
            flag
        )


def test_every_setting_is_read_by_the_engine_or_the_server():
    package = Path(serve.__file__).parents[1]
    declaring = ("config.py", "engine_flags.py", "serve.py", "options.py")
    source = "".join(p.read_text() for p in package.rglob("*.py") if p.name not in declaring)
    names = [field.name for field in dataclasses.fields(EngineConfig)] + [*ServerOptions._fields]
    assert [name for name in names if not re.search(rf"\.{name}\b", source)] == []


def test_several_names_may_come_before_or_after_the_model():
    for line in ("x/y --served-model-name a b", "--served-model-name a b x/y"):
        config = engine_config(parsed(line))
        assert (config.model, config.model_names) == ("x/y", ("a", "b"))


@pytest.mark.parametrize("last", ["served-model-name: a", "allowed-hosts: a.example"])
def test_no_list_swallows_the_model(tmp_path, last):
    (path := tmp_path / "a.yaml").write_text(f"model: old/model\n{last}")
    flag = "--" + last.replace(":", "")
    for line in (f"--config {path} new", f"{flag} --trust-remote-code new"):
        assert engine_config(parsed(line)).model == "new"
    with pytest.raises(SystemExit):
        parsed("--allowed-hosts a.example new/model")


def test_a_model_is_not_taken_for_an_origin(capsys):
    with pytest.raises(SystemExit):
        parsed("--allowed-origins * a/b")
    assert "a/b is neither" in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["serve"]])
def test_the_version(capsys, command):
    with pytest.raises(SystemExit):
        main([*command, "--version"])
    assert capsys.readouterr().out == f"jaxserve {VERSION}\n"
