"""Adapters by model name: over HTTP, through the admin routes, and in batch files."""

import json

import pytest

from jaxserve.cli.main import main
from tests.helpers.adapters import matrix_shapes, random_adapter, write_adapter
from tests.helpers.processes import ONE_ROW, fetch, serve
from tests.helpers.serving import (
    TINY,
    Served,
    assert_idle,
    chat_body,
    exactly,
    few_programs,
    start_engine,
    wait_until,
)

BODY = {"prompt": "Count", "temperature": 0, "max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    adapters = (random_adapter(matrix_shapes(TINY), seed=seed) for seed in range(2))
    return [str(write_adapter(tmp_path_factory.mktemp("adapter"), *each)) for each in adapters]


def total(reply):
    return exactly(sum(reply["choices"][0]["logprobs"]["token_logprobs"]))


def test_adapters_are_listed_loaded_replaced_and_unloaded(folders):
    engine = start_engine(enable_lora=True, lora_modules=(("first", folders[0]),))
    with Served(engine, enable_admin=True) as served:

        def answer(model):
            reply = served.json("/v1/completions", BODY | {"model": model})
            assert reply["model"] == model
            return total(reply).expected

        def load(name, path, **fields):
            return served.send(
                "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path} | fields
            )

        assert load("second", folders[1])[0] == 200
        cards = served.json("/v1/models")["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [
            ("tiny", None),
            ("first", "tiny"),
            ("second", "tiny"),
        ]
        base, first, second = map(answer, ("tiny", "first", "second"))
        assert len({base, first, second}) == 3
        assert (
            served.json("/v1/messages", chat_body("a", model="first", max_tokens=1))["model"]
            == "first"
        )
        for name, path, cause in (
            ("tiny", folders[0], "taken"),
            ("first", folders[1], "taken"),
            ("x", str(TINY), "adapter_config"),
        ):
            status, text = load(name, path)
            assert (status, cause in text) == (400, True)
        assert load("first", folders[1], load_inplace=True)[0] == 200
        assert answer("first") == exactly(second)

        with served.stepping() as gate:
            running = served.open("/v1/completions", BODY | {"model": "second"})
            gate.step(2)
            served.json("/v1/unload_lora_adapter", {"lora_name": "second"})
            assert served.send("/v1/completions", BODY | {"model": "second"})[0] == 404
        assert total(json.loads(running.getresponse().read())) == second
        wait_until(lambda: len(engine.core.engine.adapters._loaded) == 1)
        assert served.send("/v1/unload_lora_adapter", {"lora_name": "second"})[0] == 404
        assert_idle(engine)

        assert served.send("/v1/models/load", {"model": folders[0]})[0] == 400
        assert answer("first") == exactly(second)
        with few_programs():
            served.json("/v1/models/load", {"model": str(TINY)})
        assert [card["id"] for card in served.json("/v1/models")["data"]] == ["tiny"]


def test_a_short_request_passes_a_long_one_on_another_adapter_and_neither_changes(folders):
    def texts(reply):
        return [choice["text"] for choice in reply["choices"]]

    engine = start_engine(enable_lora=True, lora_modules=tuple(zip("ab", folders, strict=True)))
    heavy = BODY | {"model": "a", "n": 12, "max_tokens": 60, "temperature": 1, "seed": 1}
    short = BODY | {"model": "b", "max_tokens": 3}
    with Served(engine) as served:
        alone = [served.json("/v1/completions", body) for body in (heavy, short)]
        with served.stepping() as gate:
            first = served.open("/v1/completions", heavy)
            gate.step(12)
            second = served.open("/v1/completions", short)
            wait_until(engine.core.engine._inbox.qsize)
            gate.step(8)
            second.sock.settimeout(10)
            assert total(json.load(second.getresponse())) == total(alone[1]).expected
        assert texts(json.load(first.getresponse())) == texts(alone[0])
        assert_idle(engine)


def test_the_command_and_a_batch_file_serve_them_alike(tmp_path, folders):
    flags = [
        "--enable-lora",
        "--lora-modules",
        f"a={folders[0]}",
        json.dumps({"name": "b", "path": folders[1]}),
    ]
    lines = [
        {"custom_id": name, "url": "/v1/completions", "body": BODY | {"model": name}}
        for name in "ab"
    ]
    (tmp_path / "in").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert (
        main(
            [
                "batch",
                "-i",
                str(tmp_path / "in"),
                "-o",
                str(tmp_path / "out"),
                *map(str, ONE_ROW),
                *flags,
            ]
        )
        == 0
    )
    rows = {
        row["custom_id"]: row["response"]["body"]
        for row in map(json.loads, (tmp_path / "out").read_bytes().splitlines())
    }
    with serve(tmp_path / "log", *ONE_ROW, *flags[:3], "--enable-admin", "--enable-sleep-mode") as (
        _,
        url,
        _,
    ):
        fetch(f"{url}/sleep?level=2", {})
        fetch(f"{url}/v1/load_lora_adapter", {"lora_name": "b", "lora_path": folders[1]})
        fetch(f"{url}/wake_up", {})
        for name in "ab":
            assert (
                total(json.loads(fetch(f"{url}/v1/completions", BODY | {"model": name})))
                == total(rows[name]).expected
            )
            fetch(f"{url}/v1/unload_lora_adapter", {"lora_name": name})
