"""The probe passes our server, and fails replies that were tampered with."""

import copy
import json

import pytest

from tests import stop_probe
from tests.helpers.serving import VOCAB_SIZE
from tests.stop_probe import Probe, Violation, check_stop, read_body, read_stream


def test_the_server_keeps_the_contract(tiny, capsys):
    assert Probe(tiny.url).vocab_size() == VOCAB_SIZE
    stop_probe.main([tiny.url])
    assert int(capsys.readouterr().out.split()[0]) > 20


def token_after_the_stop(frames):
    choice = frames[-2]["choices"][0]
    choice["token_ids"] *= 2
    choice["logprobs"] = {name: values * 2 for name, values in choice["logprobs"].items()}
    frames[-1]["usage"]["completion_tokens"] += 1


def missing_last_logprob(frames):
    frames[-2]["choices"][0]["logprobs"]["token_logprobs"].pop()


def another_tokens_logprob(frames):
    arrays = frames[-2]["choices"][0]["logprobs"]
    arrays["token_logprobs"][-1] -= 1
    arrays["top_logprobs"][-1][arrays["tokens"][-1]] -= 1


def content_after_the_finish(frames):
    late = copy.deepcopy(frames[-2])
    late["choices"][0] |= {"text": "!", "token_ids": [], "logprobs": None, "finish_reason": None}
    frames.insert(-1, late)


def stop_reason(change):
    def tamper(frames):
        choice = frames[-2]["choices"][0]
        choice["stop_reason"] = change(choice["stop_reason"])

    return tamper


@pytest.mark.parametrize(
    ("tamper", "broken"),
    [
        (token_after_the_stop, "ends at the trigger"),
        (stop_reason(lambda trigger: trigger + 1), "integer id"),
        (stop_reason(str), "integer id"),
        (stop_reason(float), "integer id"),
        (stop_reason(lambda trigger: None), "integer id"),
        (missing_last_logprob, "each id has a logprob"),
        (another_tokens_logprob, "keeps its logprob"),
        (content_after_the_finish, "nothing follows the finish"),
        (lambda frames: frames[-1]["usage"].update(completion_tokens=1), "usage counts"),
        (lambda frames: frames.append(frames[-1]), "one usage frame"),
        (lambda frames: frames.pop(), "usage is the last frame"),
    ],
)
def test_a_malformed_stream_is_rejected(tiny, tamper, broken):
    probe = Probe(tiny.url)
    baseline = probe.ask(False)
    index = max(map(baseline.token_ids.index, baseline.token_ids))
    text = probe.raw(True, stop_token_ids=[baseline.token_ids[index]])
    frames = [json.loads(frame.removeprefix("data: ")) for frame in text.split("\n\n")[:-2]]

    def check():
        text = "".join(f"data: {json.dumps(frame)}\n\n" for frame in frames) + "data: [DONE]\n\n"
        check_stop(read_stream(text, "tiny"), baseline, index)

    check()
    tamper(frames)
    with pytest.raises(Violation, match=broken):
        check()


def test_a_stream_must_end_and_a_body_must_name_its_model(tiny):
    probe = Probe(tiny.url)
    stream = probe.raw(True)
    for text in (stream.removesuffix("data: [DONE]\n\n"), stream + "data: {}\n\n"):
        with pytest.raises(Violation, match="ends with"):
            read_stream(text, "tiny")
    with pytest.raises(Violation, match="names the model"):
        read_body(probe.raw(False), "another")
