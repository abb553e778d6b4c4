"""Tests write authorization. Every server binds to loopback, but gets the `Permission` of the `listen` under test."""

import pytest
from click.testing import CliRunner

from streamer.cli import cli
from streamer.errors import StreamerError
from streamer.web.permission import TOKEN_HEADER, Permission, read_token
from streamer.web.server import run_server
from tests.web.test_server import ACCEPT_ALS_BODY, JSON_HEADERS, fetch_novelty_verdict, send_request

ALL_INTERFACES = "0.0.0.0:6066"


@pytest.mark.parametrize("listen", ["127.0.0.1:1", "127.1.2.3:1", "localhost:1", "[::1]:1"])
def test_loopback_needs_no_token(listen):
    assert Permission(listen).mode == "open"


@pytest.mark.parametrize("listen", [ALL_INTERFACES, "[::]:1", "192.0.2.1:1", "streamer-0:1", "localhost.example:1"])
def test_a_non_loopback_address_needs_a_token(listen):
    assert Permission(listen).mode == "off"


def test_without_a_token_a_non_loopback_worker_is_read_only(worker):
    with run_server("127.0.0.1:0", worker, Permission(ALL_INTERFACES)) as address:
        for headers in (JSON_HEADERS, JSON_HEADERS | {TOKEN_HEADER: ""}, JSON_HEADERS | {TOKEN_HEADER: "any"}):
            status, response_body = send_request(address, "/api/accept", ACCEPT_ALS_BODY, headers)
            assert (status, b"STREAMER_ACCEPT_TOKEN" in response_body) == (403, True)
        assert fetch_novelty_verdict(address)["drift"] == -1


@pytest.mark.parametrize("listen", [ALL_INTERFACES, "127.0.0.1:6066"])
def test_a_configured_token_is_required_on_any_address(worker, listen):
    with run_server("127.0.0.1:0", worker, Permission(listen, "right")) as address:
        for token_headers in ({}, *({TOKEN_HEADER: token} for token in ("", "wrong", "righ", "ríght"))):
            assert send_request(address, "/api/accept", ACCEPT_ALS_BODY, JSON_HEADERS | token_headers)[0] == 403
        assert fetch_novelty_verdict(address)["drift"] == -1
        assert send_request(address, "/api/accept", ACCEPT_ALS_BODY, JSON_HEADERS | {TOKEN_HEADER: "right"})[0] == 200
        assert fetch_novelty_verdict(address)["drift"] == 0


def test_the_command_takes_the_token_from_a_variable_or_a_file(worker, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_bytes(b"\xef\xbb\xbfright\r\n")
    with run_server("127.0.0.1:0", worker, Permission(ALL_INTERFACES, "right")) as address:

        def run_accept(*arguments, **environment):
            return CliRunner().invoke(cli, ["accept", "--worker", address, *arguments], env=environment)

        assert "token is needed" in str(run_accept("model=als").exception)
        assert "not the worker's token" in str(run_accept("model=als", STREAMER_ACCEPT_TOKEN="wrong").exception)
        assert "Accepted" in run_accept("model=als", STREAMER_ACCEPT_TOKEN="right").output
        assert "Accepted" in run_accept("model=trending", "--token-file", str(token_file)).output
        assert "Accepted" in run_accept("model=explorer", STREAMER_ACCEPT_TOKEN_FILE=str(token_file)).output


def test_an_invalid_token_setting_is_an_error(tmp_path):
    empty_file = tmp_path / "empty"
    empty_file.write_text("\n")
    for token, token_file, message in (
        (None, empty_file, "must hold one word"),
        ("two words", None, "must hold one word"),
        (None, tmp_path / "missing", "cannot read accept_token_file"),
        ("token", empty_file, "remove one"),
    ):
        with pytest.raises(StreamerError, match=message):
            read_token(token, token_file)
