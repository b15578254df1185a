"""A strict check of the stop contract on any server: `python tests/stop_probe.py URL`.

It needs only the standard library. It learns a greedy reply, makes each kind of stop land in it,
and checks the trigger, its logprob, the token count and the end of the stream.
"""

import argparse
import json
import math
import os
import sys
import urllib.error
import urllib.request
from typing import NamedTuple

PROMPT = "Count from 3 to 29."
ARRAYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
# Two runs of one prompt may be batched or cached differently, and bfloat16 then rounds differently.
LOGPROB_TOLERANCE = 0.15


class Violation(Exception):
    pass


class Outcome(NamedTuple):
    token_ids: list
    logprobs: list
    text: str
    finish_reason: str
    stop_reason: object


def require(condition, promise):
    if not condition:
        raise Violation(promise)


def read_body(text, model):
    body = json.loads(text)
    outcome = _join([body], model)
    _check_usage(body, outcome)
    return outcome


def read_stream(text, model):
    require(text.endswith("data: [DONE]\n\n"), "the stream ends with [DONE]")
    frames = text.split("\n\n")[:-2]
    require(all(frame.startswith("data: {") for frame in frames), "frames before [DONE] are JSON")
    require(len(frames) >= 2, "a stream has a finish and a usage frame")
    *chunks, last = (json.loads(frame.removeprefix("data: ")) for frame in frames)
    require(last.get("choices") == [] and last.get("model") == model, "usage is the last frame")
    require(not any(chunk.get("usage") for chunk in chunks), "there is one usage frame")
    outcome = _join(chunks, model)
    _check_usage(last, outcome)
    return outcome


def _join(bodies, model):
    token_ids, logprobs, text, choice = [], [], "", {}
    for body in bodies:
        require(not choice.get("finish_reason"), "nothing follows the finish")
        require(body.get("model") == model, "every body names the model")
        require(len(body.get("choices") or []) == 1, "there is one choice")
        choice = body["choices"][0]
        ids = choice.get("token_ids")
        require(isinstance(ids, list), "token ids are returned")
        require(
            ids or not (choice.get("finish_reason") and choice["text"]), "no text at a bare end"
        )
        logprobs += _own_logprobs(ids, choice.get("logprobs") or {})
        token_ids += ids
        text += choice["text"]
    require(choice.get("finish_reason"), "the reply has a finish_reason")
    return Outcome(token_ids, logprobs, text, choice["finish_reason"], choice.get("stop_reason"))


def _own_logprobs(ids, arrays):
    tokens, values, tops, offsets = (arrays.get(name) or [] for name in ARRAYS)
    require(len(ids) == len(values) == len(tops) == len(offsets), "each id has a logprob")
    require(tokens == [f"token_id:{token_id}" for token_id in ids], "logprobs name their ids")
    for token, value, top in zip(tokens, values, tops, strict=True):
        require(isinstance(value, int | float) and -math.inf < value <= 0, "a logprob is finite")
        require(top.get(token) == value, "a token's logprob is its own")
    return values


def _check_usage(body, outcome):
    count = (body.get("usage") or {}).get("completion_tokens")
    require(count == len(outcome.token_ids), "usage counts every id")


def check_stop(outcome, baseline, index):
    """The reply must be the baseline up to `index`, whose token is the trigger."""
    trigger = baseline.token_ids[index]
    require(outcome.token_ids == baseline.token_ids[: index + 1], "the reply ends at the trigger")
    require(outcome.finish_reason == "stop", "a trigger finishes with stop")
    reason = outcome.stop_reason
    require(type(reason) is int and reason == trigger, "stop_reason is the trigger's integer id")
    drift = abs(outcome.logprobs[-1] - baseline.logprobs[index])
    require(drift < LOGPROB_TOLERANCE, "the trigger keeps its logprob")
    require(index > 0 or not outcome.text, "the trigger's text is left out")


class Probe:
    def __init__(self, url):
        self._url = url.rstrip("/").removesuffix("/v1")
        self.model = json.loads(self._send("/v1/models", None, "application/json"))["data"][0]["id"]

    def _send(self, path, body, content_type):
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("OPENAI_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(
            self._url + path, body and json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=300) as response:
            require(response.headers.get_content_type() == content_type, f"it is {content_type}")
            return response.read().decode()

    def raw(self, stream, **fields):
        body = {"model": self.model, "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
        body |= {"ignore_eos": True, "logprobs": 1}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True} | fields
        if not stream:
            return self._send("/v1/completions", body, "application/json")
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return self._send("/v1/completions", body, "text/event-stream")

    def ask(self, stream, **fields):
        return (read_stream if stream else read_body)(self.raw(stream, **fields), self.model)

    def vocab_size(self):
        """The first id that the server refuses as a stop id."""
        low, high = 0, 2**21
        while high - low > 1:
            middle = (low + high) // 2
            try:
                self.raw(False, max_tokens=1, stop_token_ids=[middle])
                low = middle
            except urllib.error.HTTPError as error:
                require(error.code == 400, "an id outside the vocabulary gets a 400")
                high = middle
        return high

    def run(self, vocab_size=None):
        """-> the number of replies that were checked."""
        everything = list(range(vocab_size or self.vocab_size()))
        baseline = self.ask(False)
        ids = baseline.token_ids
        ending = (len(ids), baseline.finish_reason, baseline.stop_reason)
        require(ending == (12, "length", None), "ignore_eos runs to max_tokens")
        cases = [(0, {"stop_token_ids": order}) for order in (everything, everything[::-1])]
        for index in sorted(map(ids.index, set(ids))):
            cases.append((index, {"stop_token_ids": [ids[index]]}))
            cases.append((index, {"stop_token_ids": [ids[index]], "max_tokens": index + 1}))
        for index, fields in cases:
            whole, streamed = self.ask(False, **fields), self.ask(True, **fields)
            check_stop(whole, baseline, index)
            check_stop(streamed, baseline, index)
            require(streamed.text == whole.text, "a stream adds up to the whole reply")
        return 1 + 2 * len(cases)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--vocab-size", type=int, help="default: found from the ids it refuses")
    args = parser.parse_args(argv)
    try:
        print(f"{Probe(args.url).run(args.vocab_size)} replies kept the stop contract")
    except Violation as violation:
        sys.exit(f"broken: {violation}")
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"cannot probe {args.url}: {error!r}")


if __name__ == "__main__":
    main()
