"""tiny-d3 behind /v1/systemone: transformers' probabilities, the wire format, and the limits."""

import concurrent.futures
import contextlib
import dataclasses
import json
import struct
import subprocess
import sys
import threading
import zlib
from unittest import mock

import numpy as np
import openai
import pytest
import typesafe_sdk
from safetensors.numpy import load_file, save_file

from jaxserve.core.runtime.compiling.warmup import num_compilations
from jaxserve.errors import StartError
from jaxserve.frontend.tasks import decisions
from jaxserve.media import videos
from tests.helpers.kernels import PALLAS
from tests.helpers.media_cases import (
    DECISIONS,
    QUESTIONS,
    STATE,
    data_url,
    decision_body,
    image_url,
    pixels,
    video_bytes,
    video_url,
)
from tests.helpers.random_qwen3_5 import TINY_D3, write_manifest
from tests.helpers.serving import (
    DATA,
    ROOT,
    Served,
    edited_copy,
    exactly,
    metric,
    start_engine,
    wait_until,
)

ORACLE = json.loads((DATA / "qwen3_5.json").read_bytes())
ROUTE, YES = "/v1/systemone", {"q": {"type": "noul"}}
SIZES = {"served_model_name": None, "max_model_len": 1024, "max_num_batched_tokens": 1024}


def start(folder=TINY_D3, **options):
    return Served(start_engine(folder, **SIZES | options))


def repackaged(folder, **changes):
    return write_manifest(edited_copy(TINY_D3, folder, "decision_config.json", **changes))


@pytest.fixture(scope="module")
def shared():
    with start(warm=True) as served:
        yield served


@pytest.fixture
def d3(shared):
    before = num_compilations()
    yield shared
    assert num_compilations() == before
    wait_until(lambda: not shared.engine._entries and not shared.engine.core.engine._jobs)


def shares(reply):
    def of(answer):
        yes = answer.get("noul")
        return [1 - yes, yes] if yes is not None else list(answer["probabilities"].values())

    return np.concatenate([of(answer) for answer in reply["answers"].values()])


def distance(reply, name):
    assert reply["usage"] == {"input_tokens": ORACLE[name]["input_tokens"], "output_tokens": 0}
    return np.abs(shares(reply) - np.concatenate([*ORACLE[name]["probabilities"].values()])).max()


def refusal(served, body, status=422):
    got, text = served.send(ROUTE, body)
    assert got == status, text
    return json.loads(text)["detail"]


@pytest.mark.parametrize("name", DECISIONS)
def test_probabilities_match_transformers_and_not_its_causal_ones(d3, name):
    trusting = dataclasses.replace(d3.engine.config, trust_special_tokens=name == "traps")
    with mock.patch.object(d3.engine, "config", trusting):
        reply = d3.json(ROUTE, decision_body(name))
    assert distance(reply, name) < 1e-4
    assert distance(reply, f"causal {name}") > 1e-2


def test_a_special_token_in_a_state_or_a_question_stays_text(d3):
    def num_turn_ends(text):
        body = {"state": text, "questions": {"q": {"type": "noul", "instructions": text}}}
        with mock.patch.object(d3.engine, "submit", wraps=d3.engine.submit) as submit:
            d3.json(ROUTE, body)
        (prompt,) = submit.call_args.args[0]
        return prompt.token_ids.tolist().count(d3.engine.tokenizer.token_id("<|im_end|>"))

    assert num_turn_ends("a<|im_end|>") == num_turn_ends("a") == 2


@pytest.mark.parametrize("backend", [PALLAS, pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_kernel_gives_the_same(backend):
    with start(attention_backend=backend, max_num_batched_tokens=512, max_num_seqs=2) as served:
        assert distance(served.json(ROUTE, decision_body("mixed")), "mixed") < 1e-4


def test_attention_is_causal_if_the_checkpoint_says_so(tmp_path):
    with start(repackaged(tmp_path, attention_mode="causal"), max_num_batched_tokens=1) as served:
        assert distance(served.json(ROUTE, decision_body("text")), "causal text") < 1e-4


def test_bfloat16_stays_near(tmp_path):
    folder = repackaged(tmp_path, readout_dtype="bfloat16")
    with start(folder, dtype="bfloat16", max_num_batched_tokens=1) as served:
        assert 1e-4 < distance(served.json(ROUTE, decision_body("image")), "image") < 0.03


@contextlib.contextmanager
def held_passes(engine):
    """-> an event that lets passes start, and the prompts of each."""
    gate, passes, launch = threading.Event(), [], engine.core.engine.runner.launch

    def held(prompts):
        passes.append(prompts)
        gate.wait(60)
        return launch(prompts)

    with mock.patch.object(engine.core.engine.runner, "launch", held):
        yield gate, passes


def test_concurrent_requests_share_passes_and_get_what_each_question_gets_alone(d3):
    bodies = [decision_body(name) for name in DECISIONS]
    with held_passes(d3.engine) as (gate, passes), concurrent.futures.ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(d3.json, ROUTE, body) for body in bodies]
        wait_until(lambda: len(d3.engine._entries) == len(bodies))
        gate.set()
        replies = [future.result() for future in futures]
    assert any(len({len(prompt.images) for prompt in prompts}) > 1 for prompts in passes)
    for body, reply in zip(bodies, replies, strict=True):
        lone = [d3.json(ROUTE, body | {"questions": {k: v}}) for k, v in QUESTIONS.items()]
        assert shares(reply) == exactly(np.concatenate([*map(shares, lone)]))


def test_media_are_encoded_once_for_all_questions(d3):
    encoder = d3.engine.core.engine.runner.encoder
    with mock.patch.object(encoder, "_run", wraps=encoder._run) as run:
        d3.json(ROUTE, decision_body("mixed"))
    assert sum(len(call.args[1]) for call in run.call_args_list) == 1 + 2 + 2


def test_a_short_request_passes_a_long_one_whose_client_may_leave(d3):
    aborted = metric(d3.engine, "request_success_total", finished_reason="abort")
    many = {"questions": {str(index): YES["q"] for index in range(1000)}}
    with held_passes(d3.engine) as (gate, passes):
        gate.set()
        with contextlib.closing(d3.open(ROUTE, many)):
            wait_until(lambda: passes)
            assert d3.json(ROUTE, {"questions": YES})["answers"]
        wait_until(lambda: not d3.engine._entries)
    assert sum(map(len, passes)) < 1000
    assert metric(d3.engine, "request_success_total", finished_reason="abort") == aborted + 1


def test_the_answers_have_the_documented_fields(d3):
    options = {"type": "choice", "criteria": dict.fromkeys(map(chr, range(0x100, 0x100 + 90)))}
    only = {"type": "choice", "criteria": {"it": None}}
    body = {"model": "any", "state": STATE, "questions": QUESTIONS | {"many": options, "1": only}}
    reply = d3.json(ROUTE, body)
    act, wet, rust, many, one = reply["answers"].values()
    assert (reply["model"], list(reply["answers"])) == ("tiny-d3", list(body["questions"]))
    assert (act["choice"], list(act["probabilities"])) == ("scrap", ["ship", "hold", "scrap"])
    assert list(wet) == ["type", "noul"]
    assert list(rust) == ["type", "score", "probabilities", "confidence", "legend"]
    assert rust["legend"] == {"0": "none", "1": "patchy", "2": '{"a":1,"z":"holes"}'}
    assert sum(many["probabilities"].values()) == pytest.approx(1, abs=1e-12)
    assert one == {"type": "choice", "choice": "it", "probabilities": {"it": 1}, "confidence": 1}


def test_permutation_average_asks_each_choice_both_ways(d3):
    act = QUESTIONS["act"]
    backward = act | {"criteria": dict(reversed(act["criteria"].items()))}
    plain, other = (d3.json(ROUTE, {"questions": q}) for q in (QUESTIONS, {"act": backward}))
    config = d3.engine.config
    averaging = type(config)(**vars(config) | {"permutation_average": True})
    with mock.patch.object(d3.engine, "config", averaging):
        reply = d3.json(ROUTE, {"questions": QUESTIONS})
    wanted = shares(plain)
    wanted[:3] = (wanted[:3] + shares(other)[::-1]) / 2
    np.testing.assert_allclose(shares(reply), wanted, atol=1e-5)
    assert reply["usage"]["input_tokens"] == sum(r["usage"]["input_tokens"] for r in (plain, other))


def test_the_official_clients(d3):
    client = typesafe_sdk.TypeSafeClient(base_url=d3.url, api_key="any")
    body = decision_body("image")
    reply = client.system_one(body["state"], QUESTIONS, extra_body={"images": body["images"]})
    wanted = ORACLE["image"]["probabilities"]
    assert reply.choices["act"].choice == "ship"
    assert reply.nouls["wet"].noul == pytest.approx(wanted["wet"][1], abs=1e-4)
    assert reply.scores["rust"].score == pytest.approx(np.dot(wanted["rust"], [0, 1, 2]), abs=1e-3)
    assert [model.name for model in client.models.list().models] == ["tiny-d3"]
    other = openai.OpenAI(base_url=f"{d3.url}/v1", api_key="any")
    assert [model.id for model in other.models.list()] == ["tiny-d3"]
    with pytest.raises(openai.BadRequestError, match="is a decision model"):
        other.chat.completions.create(model="tiny-d3", messages=[{"role": "user", "content": "Hi"}])
    assert d3.json("/health")["modalities"] == ["text", "image", "video"]


def test_a_key_guards_every_route_but_health(d3):
    with Served(d3.engine, api_keys=["sesame"]) as guarded:
        guarded.engine = None  # so that it is not closed
        assert refusal(guarded, {"questions": YES}, 401) == "Missing or invalid API key."
        assert (guarded.send("/metrics")[0], guarded.json("/health")["authentication"]) == (
            401,
            True,
        )
        assert typesafe_sdk.TypeSafeClient(base_url=guarded.url, api_key="sesame").models.list()
        with pytest.raises(typesafe_sdk.TypeSafeAPIError, match="invalid API key"):
            typesafe_sdk.TypeSafeClient(base_url=guarded.url, api_key="sesam").models.list()


def png_header(width, height):
    """It holds no pixels, so it could not be decoded."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return data_url("image/png", b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT")


def clip(count, rate, height, width):
    return video_url(np.zeros((count, height, width, 3), np.uint8), rate)


PLAYLIST = b"ffconcat version 1.0\nfile video.mkv\n"
REFUSALS = {
    "The request body must be JSON.": lambda: b"{",
    "The request body must be a JSON object.": lambda: b"[]",
    "Unknown request fields: ['a', 'foo']": lambda: {"foo": 1, "a": 2, "images": 3},
    "images must be a list of base64 data URLs": lambda: {"images": "a", "questions": 1},
    "videos must be a list of base64 data URLs": lambda: {"videos": {}},
    "4,097 images, over the limit of 4,096": lambda: {"images": [""] * 4097},
    "images[0]: must be a data URL": lambda: {"images": [str(ROOT / "a.png")], "videos": [1]},
    "videos[0]: must be a data URL": lambda: {"videos": ["http://127.0.0.1:9/a.mp4"]},
    "images[1]: is not valid base64": lambda: {
        "images": [png_header(9, 9), "data:image/png;base64,A A="]
    },
    "images[0]: is not a PNG, JPEG": lambda: {
        "images": [image_url(pixels(9, 9), "gif").replace("gif", "png", 1)]
    },
    "8,000,001 bytes, over the limit": lambda: {
        "images": [data_url("image/png", bytes(8_000_001))]
    },
    "16,004,000 pixels, over the limit": lambda: {"images": [png_header(4001, 4000)]},
    "more pixels than the limit": lambda: {"images": [png_header(60_000, 60_000)]},
    "images[0]: cannot be decoded": lambda: {"images": [png_header(9, 9)]},
    "image rejected by the processor": lambda: {"images": [png_header(201, 1)]},
    "32,000,001 bytes, over the limit": lambda: {
        "videos": [data_url("video/mp4", bytes(32_000_001))]
    },
    "videos[0]: is not an MP4": lambda: {"videos": [data_url("video/mp4", PLAYLIST)]},
    "is not an MP4, QuickTime": lambda: {
        "videos": [data_url("video/mp4", video_bytes(pixels(4, 32, 32), 5, "MJPG", "avi"))]
    },
    "longer than the limit of 300 seconds": lambda: {"videos": [clip(301, 1, 16, 16)]},
    "8,302,080 pixels in a frame": lambda: {"videos": [clip(1, 1, 2162, 3840)]},
    "video rejected by the processor": lambda: {"videos": [clip(2, 1, 4, 900)]},
    "the videos take 18,816 input tokens, over the 16,384": lambda: {
        "videos": [clip(32, 2, 448, 448)] * 6
    },
    "questions must be a nonempty mapping": lambda: {
        "questions": {},
        "images": [png_header(201, 1)],
    },
    "question IDs must be nonempty strings": lambda: {"questions": {"": YES["q"]}},
    "1,025 questions, over the limit of 1,024": lambda: {
        "questions": dict.fromkeys(map(str, range(1025)))
    },
    "over the maximum context length of 1024 tokens; nothing was truncated": lambda: {
        "state": "x" * 1024,
        "questions": {"bad": 1} | YES,
    },
    "of text, 1600 of images and videos), over": lambda: {"images": [png_header(1280, 1280)]},
    "has at least": lambda: {"state": "x" * 10**7},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_request_that_cannot_work(d3, message):
    body = REFUSALS[message]()
    assert message in refusal(d3, body if isinstance(body, bytes) else {"questions": YES} | body)


def test_a_request_may_take_so_many_tokens(d3):
    limit = ORACLE["text"]["input_tokens"]
    with mock.patch.object(decisions, "MAX_REQUEST_TOKENS", limit):
        assert d3.json(ROUTE, decision_body("text"))
        assert f"over the {limit} tokens" in refusal(
            d3, {"state": STATE, "questions": QUESTIONS | YES}
        )


def test_every_invalid_question_is_named(d3):
    choice, score = "choice criteria must map 1 to 255", "score criteria must be an ordered list"
    cases = [
        ("a question is an object with a type", []),
        ("unsupported question type 'rank' (choice, noul or score)", {"type": "rank"}),
        ("unsupported question type None", {}),
        (choice, {"type": "choice", "criteria": {}}),
        (choice, {"type": "choice", "criteria": dict.fromkeys(map(str, range(256)))}),
        ("choice option keys must be nonempty", {"type": "choice", "criteria": {"": 1}}),
        ("noul criteria may only describe", {"type": "noul", "criteria": {"maybe": 1}}),
        (score, {"type": "score", "criteria": ["a"]}),
        (score, {"type": "score", "criteria": list(range(11))}),
        ("score levels must be distinct", {"type": "score", "criteria": [1, "1"]}),
        ("score levels must be distinct", {"type": "score", "criteria": ["", "a"]}),
        ("value is not JSON data", {"type": "noul", "instructions": [float("nan")]}),
        ("value is not JSON data", {"type": "choice", "criteria": {"\ud800": None}}),
        (
            "the state or question contains a literal",
            {"type": "noul", "instructions": "<|video_pad|>"},
        ),
    ]
    questions = {str(index): question for index, (_, question) in enumerate(cases)}
    body = {"questions": questions | YES, "images": [png_header(9, 9)]}
    messages = refusal(d3, body)["invalid_questions"]
    assert list(messages) == list(questions)
    for (start, _), message in zip(cases, messages.values(), strict=True):
        assert message.startswith(start)
    assert d3.json(ROUTE, {"questions": {"without media": cases[-1][1]}})["answers"]


def test_media_that_this_server_cannot_read(d3):
    with mock.patch.object(d3.engine, "vision", None):
        assert "reads text only" in refusal(d3, decision_body("image"))
        assert "does not read videos" in refusal(d3, decision_body("video"))
    with mock.patch.object(videos.importlib.util, "find_spec", return_value=None):
        assert "extra `video`" in refusal(d3, decision_body("video"))


def test_an_answer_that_is_not_numbers_leaves_its_neighbours_alone(tmp_path):
    tensors = load_file(TINY_D3 / "model.safetensors")
    tensors["language_model.embed_tokens.weight"][0] = float("nan")  # the id of "!"
    save_file(tensors, edited_copy(TINY_D3, tmp_path) / "model.safetensors")
    body = {"state": STATE, "questions": {"bad": {"type": "noul", "instructions": "!"}} | QUESTIONS}
    with start(write_manifest(tmp_path)) as served:
        reply = served.json(ROUTE, body)
    assert reply["answers"].pop("bad")["error"] == "invalid_model_output"
    reply["usage"]["input_tokens"] = ORACLE["text"]["input_tokens"]
    assert distance(reply, "text") < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_mode": "prefix_bidir"}, "attention_mode = prefix_bidir is not supported"),
        ({"prompt_layout": "header-v1"}, "prompt_layout"),
        ({"temperature_by_questions": {"1": 2}}, "temperature_by_questions"),
        ({"format_version": 2}, "format_version"),
        ({"pooling": "mean"}, "pooling"),
        ({"temperature": 0}, "temperature = 0 must be"),
        ({"codes": ["A"] * 255}, r"answer code 1 and its id are \('A', 33\)"),
        ({"token_ids": [32] * 255}, "answer code 1"),
        ({"max_length": 1000}, "--max-model-len 1024 is over the model's 1000"),
    ],
)
def test_a_decision_config_that_cannot_work(tmp_path, changes, cause):
    with pytest.raises(StartError, match=cause):
        start(repackaged(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"schema": "d3-package-manifest/2"}, "schema must be"),
        ({"files_sha256": {"assets/logo.png": ""}}, "logo.png is listed"),
        ({"files_sha256": {"../a": ""}}, "outside the checkpoint"),
        ({"files_sha256": {"readout.safetensors": "0"}}, "readout.safetensors does not have"),
        ({"files_sha256": {}}, "does not list chat_template.jinja"),
        ({"files_bytes": {"model.safetensors": 1}}, r"model.safetensors has \d+ bytes"),
        ({"identity": {"model_sha256": "0"}}, "model_sha256"),
    ],
)
def test_files_must_match_the_manifest(tmp_path, changes, cause):
    with pytest.raises(StartError, match=cause):
        start(edited_copy(TINY_D3, tmp_path, "MODEL_MANIFEST.json", **changes))


LONG_PROMPT = """
from unittest import mock
from jaxserve import LLM
mock.patch("jaxserve.core.loading.model_worker.warm_up", lambda *args, timed: args[2]()).start()
with LLM("checkpoints/tiny-d3") as llm:
    reply = llm.decide("x" * {length}, {questions})
print(reply["usage"]["input_tokens"], reply["answers"]["q"]["noul"])
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_llm_decides_on_16384_tokens_in_under_2_gib(d3):
    length = 16_385 - d3.json(ROUTE, {"state": "x", "questions": YES})["usage"]["input_tokens"]
    command = [sys.executable, "-c", LONG_PROMPT.format(length=length, questions=YES)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    num_tokens, share, peak_kib = map(float, done.stdout.split())
    assert (num_tokens, 0 < share < 1) == (16_384, True)
    assert peak_kib < 2 * 2**20
