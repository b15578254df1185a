"""Every limit refuses by name, and no body, however damaged, earns a 500."""

import contextlib
import copy
import http.client
import json
import logging
import socket
from unittest import mock

import numpy as np
import pytest

from jaxserve.frontend.protocols import service
from jaxserve.frontend.protocols.json_reader import read_fields
from jaxserve.frontend.server import backpressure, wire
from jaxserve.frontend.tasks import attachments, request_builder
from jaxserve.media.images import Image
from tests.frontend.protocols.test_tools import ADD
from tests.helpers.awkward import optional_properties
from tests.helpers.media_cases import image_url
from tests.helpers.random_qwen3_5 import write_qwen3_5
from tests.helpers.serving import COUNT, Served, chat_body, start_engine, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "status", "limit"),
    [
        ({"user": "a" * 2**26}, 413, "64 MiB"),
        ({"prompt": [0] * 2**22}, 413, "4,194,304 JSON values"),
        ({"metadata": nested(100)}, 400, "limit of 100"),
        ({"structured_outputs": {"json": json.dumps(nested(101))}}, 400, "limit of 100"),
        ({"prompt": ["a"] * 2049}, 400, "limit is 2048"),
        ({"prompt": ["a"] * 17, "n": 128}, 400, "limit is 2048"),
        ({"user": "\n" * 12_000_001}, 413, "12,000,000 escapes"),
        ({"user": "1" * 2**23}, 413, "4,194,304 digits"),
        ({"model": "\x7f" * 2**20}, 404, "not served here"),
        ({"n": 129}, 400, "128"),
        ({"stop": ["a"] * 65}, 400, "limit is 64"),
        ({"stop": "a" * 1025}, 400, "1024 characters"),
        ({"logprobs": 21}, 400, "20"),
        ({"structured_outputs": {"regex": "a" * 2**20}}, 400, "1,048,576 characters"),
        ({"structured_outputs": {"grammar": "a" * 2**21}}, 400, "1,048,576 characters"),
        (
            {"prompt": [[7] * 500] * 2, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0},
            400,
            "2,097,152",
        ),
        (dict.fromkeys(map(str, range(300)), 0), 400, "limit is 256"),
        ({"prompt": "a " * 10**6}, 400, "at least"),
        ({"metadata": [[]] * 2**18}, 413, "262,144 arrays and objects"),
        ({"metadata": [0] * (2**19 + 1)}, 413, "524,288 values outside its prompts"),
        ({"prompt": dict.fromkeys(range(2**19), 0)}, 413, "524,288 values outside its prompts"),
        ({"stop_token_ids": [0] * (2**18 + 1)}, 400, "limit is 262,144"),
        ({"logit_bias": dict.fromkeys(range(2**18 + 1), 0)}, 400, "limit is 262,144"),
        ({"structured_outputs": {"json": optional_properties(5001)}}, 400, "limit is 5,000"),
        (
            {"prompt": ["a"] * 16, "n": 128, "logprobs": 20, "max_tokens": 400},
            400,
            "16,777,216 tokens and logprobs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(tiny, fields, status, limit):
    got, text = tiny.send(COMPLETIONS, {"prompt": "a"} | fields)
    assert (got, limit in text, len(text) < 2000) == (status, True, True), text


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": [None] * (2**14 + 1)}, "16,385 messages; the limit is 16,384"),
        ({"messages": [{"content": [None] * 2**15}] * 3}, "parts and calls; the limit is 65,536"),
        ({"messages": [calling("a" * 2**21)] * 3}, "limit of 4,194,304 characters"),
        ({"tools": [None] * 2049}, "2,049 tools; the limit is 2,048"),
    ],
    ids=["messages", "parts", "arguments", "tools"],
)
def test_a_conversation_is_counted_before_its_items_are_read(tiny, fields, limit):
    status, text = tiny.send(CHAT, chat_body("a") | fields)
    assert (status, limit in text) == (400, True), text


def test_a_body_is_charged_for_what_its_values_will_take(tiny):
    body = {"prompt": "a", "metadata": [0] * 1000}
    with tiny.stepping():
        client = tiny.open(COMPLETIONS, body)
        wait_until(
            lambda: tiny.server.backpressure.num_bytes > 20 * len(json.dumps(body)), seconds=5
        )
    assert client.getresponse().status == 200


@pytest.mark.parametrize(
    ("module", "name", "path", "body"),
    [
        (request_builder, "MAX_PROMPT_TOKENS", COMPLETIONS, {"prompt": [[7] * 400] * 3}),
        (service, "MAX_DECODED_BYTES", "/detokenize", {"tokens": [542] * 2**17}),
    ],
)
def test_totals_are_limited(tiny, module, name, path, body):
    with mock.patch.object(module, name, 2**10 if "prompt" in body else 2**20):
        status, text = tiny.send(path, body)
    assert (status, "over the limit of 1" in text) == (400, True)


def test_the_pixels_of_all_images_are_limited_before_any_is_decoded(tmp_path):
    def send(count):
        part = {"type": "image_url", "image_url": {"url": image_url(np.zeros((256, 256), "uint8"))}}
        return served.send("/tokenize", chat_body([{"role": "user", "content": [part] * count}]))

    with (
        Served(start_engine(write_qwen3_5(tmp_path / "model"), max_image_pixels=2**14)) as served,
        mock.patch.object(attachments, "MAX_ALL_PIXELS", 2**15),
        mock.patch.object(Image, "decode", autospec=True, side_effect=Image.decode) as decode,
    ):
        status, text = send(3)
        assert (status, "limit of 32,768 pixels" in text, decode.called) == (400, True, False)
        assert (send(2)[0], decode.call_count) == (200, 2)  # they count as they are once scaled


def test_a_batch_lines_prompts_do_not_count_as_other_values():
    line = {"custom_id": "mine", "body": {"prompt": [[7] * 1000] * 600}}
    assert read_fields(json.dumps(line).encode()) == line


def test_a_text_too_long_to_tokenize(tiny):
    status, text = tiny.send("/tokenize", {"prompt": "a" * (2**22 + 1)})
    assert (status, "4,194,304 characters" in text) == (400, True)


def test_a_full_queue_says_when_to_retry_and_a_drain_lets_it_finish(tiny):
    with Served(tiny.engine, max_queued=2) as served, served.stepping() as gate:
        served.engine = None  # so that it is not closed
        crowd = served.open(COMPLETIONS, {"prompt": "a", "n": 10})
        wait_until(lambda: served.server.backpressure.num_choices == 10)
        refused = served.open(COMPLETIONS, {"prompt": "a"}).getresponse()
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        assert (b"limit of 2" in refused.read(), served.send("/health")[0]) == (True, 200)
        served._call(served.server.drain(0.01))  # the deadline passes
        assert served.send("/health")[0] == served.send(COMPLETIONS, {"prompt": "a"})[0] == 503
        gate.permits.release(10**6)
        assert len(json.load(crowd.getresponse())["choices"]) == 10


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_holds_up_no_one(tiny, stream):
    body = {"prompt": "a", "n": 24, "max_tokens": 500, "ignore_eos": True, "logprobs": 20}
    payload = json.dumps(body | {"stream": stream, "return_tokens_as_token_ids": True}).encode()
    with socket.socket() as client, mock.patch.object(wire, "CLIENT_SECONDS", 0.2):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(tiny.url.rpartition(":")[2])))
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(payload)}\r\n\r\n"
        client.sendall(head.encode() + payload)
        wait_until(lambda: tiny.engine.core.engine.scheduler.slots.sequences)
        assert (
            tiny.complete(COUNT["prompt_ids"], max_tokens=3)["choices"][0]["text"] == "<think>\nI"
        )
        wait_until(lambda: not tiny.server.backpressure.num_choices)


def test_a_body_is_charged_as_it_comes_and_may_not_take_for_ever(tiny):
    with (
        contextlib.closing(http.client.HTTPConnection(tiny.url.removeprefix("http://"))) as slow,
        mock.patch.object(wire, "CLIENT_SECONDS", 1),
        mock.patch.object(backpressure, "MAX_HELD_BYTES", 100),
    ):
        slow.request("POST", COMPLETIONS, b" " * 99, {"Content-Length": "200"})
        wait_until(lambda: tiny.server.backpressure.num_bytes == 99)
        assert (tiny.send(COMPLETIONS, {"prompt": "a"})[0], slow.getresponse().status) == (429, 408)
    assert tiny.server.backpressure.num_bytes == 0


def test_a_template_cannot_reach_python():
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with Served(start_engine(chat_template=template)) as served:
        status, text = served.send(CHAT, chat_body("a"))
    assert (status, "unsafe" in text) == (400, True)


def test_users_text_breaks_no_frame_and_reaches_no_log(tiny, caplog):
    text = "secret\n\ndata: [DONE]\r\n\u2028\x85"
    with caplog.at_level(logging.INFO):
        frames = tiny.frames(
            COMPLETIONS, {"prompt": text, "echo": True, "a\nb": 1, "max_tokens": 1}
        )
        with socket.create_connection(("127.0.0.1", int(tiny.url.rpartition(":")[2]))) as client:
            client.sendall(b"POST / HTTP/1.1\r\nsecret and no header\r\n\r\n")
            assert b" 400 " in client.recv(99)
    assert "secret" not in caplog.text
    assert frames[0]["choices"][0]["text"].startswith(text)
    assert caplog.messages[0] == "Ignoring the unknown request field 'a\\nb'"


SAMPLING = {"temperature": 1, "top_k": 3, "top_p": 0.9, "min_p": 0, "seed": 1, "n": 1}
SAMPLING |= {"logit_bias": {"5": 1}, "stop": ["a"], "stop_token_ids": [5], "min_tokens": 0}
SAMPLING |= {"repetition_penalty": 1, "presence_penalty": 0, "model": "tiny", "prompt_logprobs": 0}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "content": None, "reasoning_content": "b", "tool_calls": [CALL]},
    {"role": "tool", "content": "1", "tool_call_id": "1"},
]
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["b", 1]}}, "required": ["a"]}
BODIES = [
    (COMPLETIONS, SAMPLING | {"prompt": [[1], "a"], "echo": True, "logprobs": 1}),
    (COMPLETIONS, {"prompt": "a", "stream": True, "structured_outputs": {"choice": ["a", "b"]}}),
    (
        COMPLETIONS,
        {"prompt": "a", "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "}},
    ),
    (
        CHAT,
        {"messages": HISTORY, "tools": [ADD], "tool_choice": ADD, "chat_template_kwargs": {"a": 1}},
    ),
    (CHAT, chat_body("a", reasoning_compression={"chunk_tokens": 1, "note_tokens": 1})),
    (CHAT, chat_body("a", thinking_token_budget=1, structured_outputs={"grammar": 'start: "a"'})),
    ("/tokenize", {"messages": HISTORY, "tools": [ADD]}),
    ("/detokenize", {"tokens": [1, 2]}),
]
WILD = [None, True, -1, 0, 0.5, 2**31, 2**63, 10**400, 1e308, 1e-46, float("nan"), float("inf")]
WILD += ["", "\ud800", "\0", "1", "<think>", [], [[]], [None], {}, {"": {}}, {"\udfff": "\ud800"}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize(("path", "valid"), BODIES, ids=range(len(BODIES)))
def test_no_wild_value_anywhere_in_a_body_earns_a_500(tiny, path, valid):
    statuses = set()
    body = json.loads(json.dumps(valid)) | {"max_tokens": 3}
    for holder, key in list(places(body))[:-1]:
        kept = holder[key]
        for wild in WILD:
            holder[key] = copy.deepcopy(wild)
            status, text = tiny.send(path, body)
            assert status < 500, (key, wild)
            assert "server_error" not in text, (key, wild)
            statuses.add(status)
        holder[key] = kept
    assert statuses >= {200, 400}
