"""Keys, CORS, the access log, the counters of statuses and the version."""

import http.client
import json
import logging

import pytest

from jaxserve.config import VERSION
from tests.helpers.serving import Served, start_engine, wait_until

PAGE, KEY = "https://app.example", {"x-api-key": "secret"}


@pytest.fixture(scope="module")
def server():
    options = {"allowed_origins": [PAGE], "metrics_prefix": "vllm", "enable_admin": True}
    with Served(start_engine(), api_keys=["secret"], **options) as served:
        yield served


def ask(server, method, path, headers, body=None):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request(method, path, body and json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.headers, response.read().decode()


def test_the_key_may_come_either_way_and_the_page_needs_none(server):
    for headers in (KEY, {"Authorization": "Bearer secret"}):
        assert json.loads(ask(server, "GET", "/version", headers)[2]) == {"version": VERSION}
    status, _, text = ask(server, "POST", "/v1/messages", {"x-api-key": "wrong"})
    assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error")
    assert [ask(server, "GET", path, {})[0] for path in ("/", "/page/chat.js", "/page/..")] == [
        200,
        200,
        401,
    ]


@pytest.mark.parametrize(
    ("origin", "path", "is_allowed"),
    [
        (PAGE, "/v1/responses", True),
        ("https://other.example", "/v1/responses", False),
        (PAGE, "/v1/models/load", False),
    ],
)
def test_cors_is_for_listed_origins_and_never_for_admin_routes(server, origin, path, is_allowed):
    status, headers, _ = ask(
        server, "OPTIONS", path, {"Origin": origin, "Access-Control-Request-Headers": "x-api-key"}
    )
    assert (status == 204, headers["Access-Control-Allow-Headers"] == "x-api-key") == (
        is_allowed,
    ) * 2
    headers = ask(server, "POST", path, {"Origin": origin} | KEY)[1]
    assert headers["Access-Control-Allow-Origin"] == (origin if is_allowed else None)


def test_requests_are_logged_and_counted_without_their_text(server, caplog):
    body = {"prompt": "private words", "max_tokens": 3, "ignore_eos": True, "stream": True}
    with caplog.at_level(logging.INFO, "jaxserve.frontend.server.access_log"):
        request_id = ask(server, "POST", "/v1/completions?private", KEY, body)[1]["x-request-id"]
        ask(server, "GET", "/v1/no%0Aroute?private", KEY)
        wait_until(lambda: "GET /v1/no%0Aroute 404" in caplog.text)
    assert f"POST /v1/completions 200 id={request_id} input_tokens=" in caplog.text
    assert "output_tokens=3 first_token_ms=" in caplog.text
    assert "private" not in caplog.text
    series = ask(server, "GET", "/metrics", KEY)[2]
    assert 'vllm:http_requests_total{handler="other",method="GET",status="404"} 1.0' in series
    assert ("vllm:num_requests_running{" in series, "jaxserve:" in series) == (True, False)
