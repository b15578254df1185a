"""No flag, variable or file leaves the server open by mistake, and no error shows a key."""

import os
from unittest import mock

import pytest

from jaxserve.cli import serve
from jaxserve.cli.engine_flags import engine_config
from jaxserve.cli.main import main
from tests.cli.test_vllm_flags import parsed


@pytest.fixture
def start(tmp_path, capsys):
    """-> the front end's options, or the error."""

    def start(*words, yaml=None, **variables):
        if yaml is not None:
            (tmp_path / "a.yaml").write_text(yaml)
            words += ("--config", str(tmp_path / "a.yaml"))
        found = []
        with (
            mock.patch.dict(os.environ, variables, clear=True),
            mock.patch.object(serve, "run", lambda args: found.append(serve.server_options(args))),
        ):
            main(["serve", *words])
        return found[0] if found else capsys.readouterr().err

    return start


@pytest.mark.parametrize("name", ["JAXSERVE_API_KEY", "VLLM_API_KEY", "DECISION_API_KEY"])
def test_each_variable_gives_the_key_and_none_may_be_empty(start, name):
    assert start(**{name: "secret\n"}).api_keys == ["secret"]
    assert start("--api-key", "flag", **{name: "secret"}).api_keys == ["flag"]
    assert f"{name} is given but empty" in start(**{name: ""})


@pytest.mark.parametrize("flag", ["api-key", "host", "admin-key"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [("", "empty"), (" ", "empty"), ("${KEY}", "expanded"), ("$key", "expanded")],
)
def test_a_key_or_host_that_is_empty_or_unexpanded_stops_the_start(start, flag, value, cause):
    for error in (
        start("--enable-admin", f"--{flag}", value),
        start("--enable-admin", yaml=f"{flag}: {value}"),
    ):
        assert (flag in error, cause in error) == (True, True)


@pytest.mark.parametrize("switch", [["--enable-admin"], ["--profile-dir", "traces"]])
def test_admin_routes_need_a_key_of_their_own_beside_an_api_key(start, switch):
    assert "--admin-key" in start("--api-key", "a", *switch)
    assert "--admin-key" in start("--api-key-file", "a", *switch)
    assert "--admin-key" in start("--api-key", "a", "--admin-key", "a", *switch)
    assert start("--api-key", "a", *switch, JAXSERVE_ADMIN_KEY="b").admin_key == "b"


@pytest.mark.parametrize("key", ["012345", "no", "1e3", "0x1f", "12:30", "2026-01-01", "1_000"])
def test_a_value_in_a_file_is_the_text_that_was_written(start, key):
    assert start(yaml=f"api-key: {key}").api_keys == [key]


def test_a_switch_that_the_command_line_turns_off_is_off(start):
    assert not start("--enable-admin=false", yaml="enable-admin: true").enable_admin


def test_there_may_be_several_keys(start):
    assert start("m", "--api-key", "a", "b", "--api-key", "c/d").api_keys == ["a", "b", "c/d"]
    assert start(yaml="api-key: [a, c/d]").api_keys == ["a", "c/d"]
    assert start("--api-key", "b", yaml="api-key: [a, c/d]").api_keys == ["b"]


def test_a_key_and_a_model_are_not_taken_for_each_other(start):
    assert start("--api-key", "a", "org/model").api_keys == ["a"]
    for error in (
        start("--api-key", "a", "sesame", "org/model"),
        start("--api-key", "a", "sesame"),
        start("org/model", "--api-key", "a", "sesame/c"),
        start("--api-key", "a", "sesame/c", yaml="models: [a, b]"),
        start("org/model", "--trust-remote-code", "sesame"),
    ):
        assert ("put models first" in error, "sesame" in error) == (True, False)
    with pytest.raises(SystemExit):
        start("--api-key-file", "")


def test_a_revision_and_a_quoted_switch_in_a_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text("revision: 1.10\nenable-admin: 'false'")
    args = parsed(f"--config {path}")
    assert (engine_config(args).revision, args.enable_admin) == ("1.10", False)


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [
        ("enable_prefix_cahcing: false", "enable_prefix_cahcing is not a flag"),
        ("config: sesame.yaml", "names another file"),
        ("enable-admin: maybe", "true or false"),
        ("api-key: *sesame", "line 1"),
        ("api-key: !sesame", "line 1"),
        ("api-key: [sesame", "line 1"),
        ("admin-key: [sesame, sesame]", "one value"),
        ("api-key=sesame: 1", "api-key is not a flag"),
    ],
)
def test_a_fault_in_a_file_is_named_without_its_secret(start, yaml, cause):
    error = start(yaml=yaml)
    assert (cause in error, "sesame" in error) == (True, False)
