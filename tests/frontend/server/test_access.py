"""Who gets in: other sites' pages, clients at the admin routes, and connections that stall."""

import contextlib
import logging
import socket
from unittest import mock

import pytest

from jaxserve.frontend.server import connections, wire
from jaxserve.frontend.server.admin import ADMIN_ROUTES
from tests.frontend.server.test_keys_and_logs import ask
from tests.helpers.serving import Served, wait_until

BODY = {"prompt": "a", "max_tokens": 1}


@contextlib.contextmanager
def door(tiny, **options):
    """Another server before the shared engine."""
    with Served(None, **options) as served:
        served.attach(tiny.engine)
        yield served


def status(server, headers, path="/v1/completions"):
    return ask(server, "POST", path, headers, BODY)[0]


@pytest.mark.parametrize(
    ("headers", "wanted"),
    [
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Host": "other.example"}, 403),
        ({"Host": "other.example:80", "Origin": "http://other.example:80"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "localhost:2", "Origin": "http://localhost:2"}, 200),
        ({"Host": "[::1]:2"}, 200),
        ({"Host": "LOCALHOST."}, 200),
    ],
)
def test_a_server_with_no_key_takes_only_its_own_names_and_pages(tiny, headers, wanted):
    assert status(tiny, headers) == wanted
    assert ask(tiny, "GET", "/v1/models", headers)[0] == wanted


def test_allowed_names_and_origins_and_a_key_let_more_in(tiny):
    named, page = {"Host": "llm.example:8000"}, {"Origin": "https://app.example"}
    with door(tiny, allowed_hosts=["llm.example"], allowed_origins=[page["Origin"]]) as server:
        assert [status(server, each) for each in (named, page, {"Host": "a.b"})] == [200, 200, 403]
    with door(tiny, api_keys=["k"]) as server:
        assert [status(server, {"x-api-key": "k"} | each) for each in (named, page)] == [200, 403]


@pytest.mark.parametrize(
    ("hosts", "headers", "is_taken"),
    [
        ([], {"Host": "llm.example"}, True),
        ([], {"Host": "llm.example", "Origin": "http://llm.example"}, False),
        ([], {"Host": "gpu-box", "Origin": "http://gpu-box"}, True),
        (["a.example"], {"Host": "llm.example"}, False),
        (["a.example"], {"Host": "10.1.2.3:8000"}, True),
    ],
)
def test_names_on_a_network_with_no_key(tiny, hosts, headers, is_taken):
    with door(tiny, allowed_hosts=hosts) as server:
        server.server._origins.listening("0.0.0.0", ["0.0.0.0"])
        assert status(server, headers) == (200 if is_taken else 403)


def test_a_clients_key_opens_no_admin_route(tiny):
    with door(tiny, api_keys=["client"], admin_key="admin", enable_admin=True) as server:
        for path, (method, _) in ADMIN_ROUTES.items():
            got = [ask(server, method, path, {"x-api-key": key})[0] for key in ("", "client")]
            assert got == [401, 403]
        assert status(server, {"x-api-key": "admin"}, "/v1/models/load") == 400  # for its body
    with door(tiny, admin_key="admin", enable_admin=True) as server:
        assert [status(server, {}), status(server, {}, "/v1/models/load")] == [200, 401]


def test_a_clients_request_id_is_in_the_reply_and_stays_text_in_the_log(tiny, caplog):
    with caplog.at_level(logging.INFO, "jaxserve.frontend.server.access_log"):
        for given in ("a-1", 'b key=admin "'):
            assert ask(tiny, "GET", "/version", {"X-Request-Id": given})[1]["x-request-id"] == given
        wait_until(lambda: 'client_id="b key=admin \\""' in caplog.text)
    assert "client_id=a-1\n" in caplog.text


STALLS = [
    b"",
    b"POST /v1/compl",
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
]


def stalled(server, sent):
    connection = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 60)
    connection.sendall(sent)
    return connection


def is_closed_in_the_end(connection):
    with connection, contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    return True


@pytest.mark.parametrize("sent", STALLS)
def test_a_connection_that_stalls_is_closed(tiny, sent):
    with (
        mock.patch.multiple(
            connections, FIRST_REQUEST_SECONDS=0.2, IDLE_SECONDS=0.2, SWEEP_SECONDS=0.1
        ),
        mock.patch.object(wire, "CLIENT_SECONDS", 0.2),
        door(tiny) as server,
    ):
        assert is_closed_in_the_end(stalled(server, sent))


def test_half_sent_bodies_hold_no_place_in_the_queue(tiny):
    with door(tiny, max_queued=1) as server, contextlib.ExitStack() as held:
        for _ in range(20):
            held.enter_context(stalled(server, STALLS[2]))
        wait_until(lambda: server.server.backpressure.num_requests == 20)
        assert status(server, {}) == 200


@pytest.mark.parametrize("sent", STALLS)
def test_at_the_limit_of_files_the_longest_silent_makes_room(tiny, sent):
    limits = (connections.SPARE_FILES + 8,) * 2
    with (
        mock.patch.object(connections.resource, "getrlimit", return_value=limits),
        mock.patch.object(connections, "FIRST_REQUEST_SECONDS", 1000),
        mock.patch.object(wire, "CLIENT_SECONDS", 1000),
        door(tiny) as server,
        contextlib.ExitStack() as held,
    ):
        first = stalled(server, sent)
        for _ in range(10):
            held.enter_context(stalled(server, sent))
            assert ask(server, "GET", "/health", {"Connection": "close"})[0] == 200
        assert is_closed_in_the_end(first)


def test_malformed_requests_cannot_flood_the_log(tiny, caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(20):
            assert is_closed_in_the_end(stalled(tiny, b"GET / HTTP/1.1\r\nprivate\r\n\r\n"))
    assert (len(caplog.records) < 3, "private" in caplog.text) == (True, False)
