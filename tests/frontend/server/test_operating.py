"""What an operator sets up: defaults, TLS, a path's prefix, probes, traces and descriptions."""

import http.server
import json
import logging
import re
import shutil
import ssl
import subprocess
import threading
import urllib.request

import jsonschema
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from tokenizers import Tokenizer, processors

from jaxserve.config import EngineConfig
from jaxserve.errors import StartError
from jaxserve.frontend.protocols.service import ROUTES
from jaxserve.text.sampling_defaults import read_sampling_defaults
from tests.frontend.server.test_access import door
from tests.frontend.server.test_keys_and_logs import ask
from tests.helpers.retrieval import QUERY, TEXTS, write_retriever
from tests.helpers.serving import COUNT, TINY, Served, chat_body, edited_copy, start_engine

QUESTION, RENDER = COUNT["messages"][0]["content"], "/v1/chat/completions/render"


def test_a_request_overrides_the_servers_defaults_but_not_its_most_tokens(tiny):
    def rendered(server, **fields):
        return server.json(RENDER, {"messages": COUNT["messages"]} | fields)

    thinking, not_thinking = (rendered(tiny, enable_thinking=x)["token_ids"] for x in (True, False))
    defaults = {
        "default_chat_template_kwargs": {"enable_thinking": False},
        "override_generation_config": {"temperature": 0.25, "max_new_tokens": 7},
    }
    with tiny.unaudited(), Served(start_engine(**defaults)) as server:
        usual, asked = rendered(server), rendered(server, reasoning_effort="low", temperature=1)
        assert (usual["token_ids"], asked["token_ids"]) == (not_thinking, thinking)
        assert [each["sampling_params"]["temperature"] for each in (usual, asked)] == [0.25, 1]
        for fields in ({}, {"max_tokens": 100}):
            assert (
                server.complete("a", ignore_eos=True, **fields)["usage"]["completion_tokens"] == 7
            )
    assert thinking == COUNT["prompt_ids"] != not_thinking


def test_the_sampling_defaults_of_each_source(tmp_path):
    def read(**flags):
        own = {"do_sample": False, "temperature": 0.6, "top_k": 20, "max_new_tokens": 9}
        return read_sampling_defaults(own, EngineConfig(**flags), 10)

    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    assert read() == ({"temperature": 0, "top_k": 20}, 9)
    assert read(generation_config="vllm") == ({}, None)
    assert read(generation_config=str(tmp_path)) == ({"top_p": 0.5}, None)
    assert read(override_generation_config={"temperature": 1})[0]["temperature"] == 1
    assert read(override_generation_config={"do_sample": True})[0]["temperature"] == 0.6
    for name, value in {"num_beams": 2, "top_p": 2, "top_k": 0.5}.items():
        with pytest.raises(StartError, match=f"--override-generation-config: {name}"):
            read(override_generation_config={name: value})


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 5}, slice(-5, None)),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, slice(5)),
        ({"truncate_prompt_tokens": -1}, slice(-510, None)),
    ],
)
def test_a_prompt_is_truncated_if_that_is_asked_for(tiny, fields, kept):
    text, asked = "Count to 7. " * 900, fields | {"max_tokens": 2, "return_token_ids": True}
    ids = tiny.json("/tokenize", {"prompt": text})["tokens"][kept]
    assert tiny.complete(text, **asked)["choices"] == tiny.complete(ids, **asked)["choices"]
    echoed = tiny.complete(text, echo=True, logprobs=0, max_tokens=2, **fields)["choices"][0]
    assert echoed["text"].startswith(tiny.json("/detokenize", {"tokens": ids})["prompt"])
    assert len(echoed["logprobs"]["text_offset"]) == len(ids) + 2
    chat_ids = tiny.json("/tokenize", chat_body(text))["tokens"]
    assert tiny.chat(text, **asked)["prompt_token_ids"] == chat_ids[kept]


def test_truncation_keeps_the_bos_that_the_tokenizer_adds_and_echo_hides_it(tmp_path):
    library = Tokenizer.from_file(str(TINY / "tokenizer.json"))
    library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 541)])
    library.save(str(edited_copy(TINY, tmp_path) / "tokenizer.json"))
    with Served(start_engine(tmp_path)) as server:
        fields = {"truncate_prompt_tokens": 3, "max_tokens": 1}
        (choice,) = server.complete("12345", return_token_ids=True, **fields)["choices"]
        assert choice["prompt_token_ids"] == [541, *library.encode("45").ids[1:]]
        assert server.complete("12345", echo=True, **fields)["choices"][0]["text"][:2] == "45"
        # The cut falls inside a character, so the echoed text has other tokens than the prompt.
        (choice,) = server.complete("a日", echo=True, logprobs=0, **fields)["choices"]
        assert len(choice["logprobs"]["text_offset"]) == len(choice["logprobs"]["tokens"]) == 4


def test_a_message_of_the_responses_api_needs_content(tiny):
    status, text = tiny.send("/v1/responses", {"input": [{"type": "message", "role": "user"}]})
    assert (status, "a message needs content" in text) == (400, True)


@pytest.mark.parametrize(
    "fields",
    [
        *({"truncate_prompt_tokens": count} for count in (0, -2, 513)),
        *({name: [1]} for name in ("allowed_token_ids", "logprob_token_ids")),
        {"bad_words": ["a"]},
        {"suffix": "a"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, fields):
    status, text = tiny.send("/v1/completions", {"prompt": "a"} | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, *fields)


def test_scores_are_the_rerankers_and_long_texts_are_cut_under_a_flag(tmp_path):
    model, long = write_retriever("bert-scorer", tmp_path), "a b " * 500
    with Served(start_engine(model, max_model_len=None, auto_truncate=True)) as server:
        texts = [*TEXTS, long]
        ranked = server.json("/rerank", {"query": QUERY, "documents": texts})["results"]
        wanted = [each["relevance_score"] for each in sorted(ranked, key=lambda x: x["index"])]
        for body in ({"text_1": QUERY, "text_2": texts}, {"queries": [QUERY] * 4, "items": texts}):
            assert [each["score"] for each in server.json("/score", body)["data"]] == wanted
        assert server.send("/v1/score", {"queries": ["a", "b"], "documents": texts})[0] == 400
        assert server.send("/score", {"text_1": "a", "text_2": long, "truncate": False})[0] == 400


def test_the_tokenizers_settings_and_its_tokens(tiny):
    info = tiny.json("/tokenizer_info")
    assert info["chat_template"] == tiny.engine.text.chat.template.source
    asked = {"prompt": info["eos_token"], "return_token_strs": True}
    assert tiny.json("/tokenize", asked)["token_strs"] == [info["eos_token"]]


def test_vllms_extensions_are_null_when_unasked(tiny):
    chat, (choice,) = tiny.chat("a", max_tokens=1), tiny.complete("a", max_tokens=1)["choices"]
    for holder in (chat, choice):
        assert (holder["prompt_logprobs"], holder["prompt_token_ids"]) == (None, None)


def test_the_description_has_every_route_and_fits_a_real_body(tiny):
    document = tiny.json("/openapi.json")
    assert {*ROUTES, "/v1/responses/{id}", "/health"} <= document["paths"].keys()
    names = re.findall(r"#/components/schemas/([^\"]+)", json.dumps(document))
    assert {*names} <= document["components"]["schemas"].keys()
    operation = document["paths"]["/v1/chat/completions"]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid(chat_body(QUESTION, max_tokens=5))
    assert not validator.is_valid(chat_body(QUESTION, max_tokens="5"))


def test_probes_need_no_key_and_are_not_logged_while_the_model_loads(tiny, caplog):
    def probed():
        return [ask(server, "GET", path, {})[0] for path in ("/livez", "/health", "/ping")]

    with caplog.at_level(logging.INFO), Served(None, api_keys=["k"]) as server:
        assert probed() == [200, 503, 503]
        server.attach(tiny.engine)
        assert (probed(), ask(server, "POST", "/ping", {})[0]) == ([200] * 3, 200)
    assert not caplog.text


def test_a_prefix_may_be_there_or_not_and_changes_no_guard(tiny):
    options = {"api_keys": ["k"], "admin_key": "a", "enable_admin": True, "allowed_origins": ["*"]}
    with door(tiny, root_path="/llm", **options) as server:
        assert server.url.endswith("/llm")
        server.url = server.url.removesuffix("/llm")
        key, page = {"x-api-key": "k"}, {"x-api-key": "a", "Origin": "https://a.example"}
        for root in ("", "/llm"):
            asked = [("/v1/models", key), ("/v1/models", {}), ("/", {}), ("/is_paused", page)]
            got = [ask(server, "GET", root + path, headers)[0] for path, headers in asked]
            assert got == [200, 401, 200, 403]
        assert json.loads(ask(server, "POST", "/llm/v1/messages?a=b", {})[2])["type"] == "error"
        assert ask(server, "GET", "/llm", {})[1]["Location"] == "/llm/"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https(tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True)
    context = ssl.create_default_context(cafile=certificate)
    context.verify_flags = ssl.VERIFY_DEFAULT
    with door(tiny, ssl_certfile=certificate, ssl_keyfile=key) as server:
        body = json.dumps({"prompt": "a", "stream": True}).encode()
        with urllib.request.urlopen(f"{server.url}/v1/completions", body, context=context) as reply:
            assert (server.url[:6], reply.read().endswith(b"[DONE]\n\n")) == ("https:", True)
    with pytest.raises(StartError, match="not a certificate and its key"):
        Served(None, ssl_certfile=certificate)


def test_a_span_reaches_the_collector_under_its_parent_and_holds_no_text(tiny):
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    trace_id, parent_id = "ab" * 16, "cd" * 8
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        with door(tiny, otlp_traces_endpoint=endpoint, api_keys=["sesame"]) as server:
            headers = {"traceparent": f"00-{trace_id}-{parent_id}-01", "x-api-key": "sesame"}
            body = {"prompt": "private", "max_tokens": 3, "ignore_eos": True}
            ask(server, "POST", "/v1/completions", headers, body)
            ask(server, "GET", "/health", headers)
        collector.shutdown()
    (sent,) = received
    (span,) = ExportTraceServiceRequest.FromString(sent).resource_spans[0].scope_spans[0].spans
    values = {each.key: each.value for each in span.attributes}
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace_id, parent_id)
    assert values["gen_ai.usage.completion_tokens"].int_value == 3
    assert (b"private" in sent, b"sesame" in sent) == (False, False)
