"""The headers by which a browser decides whether a page may call the server."""

import argparse

import pytest
from running import one_line_error
from serving import CHAT, MESSAGES, conversing, events, serve

from octavo._cli.cors import add_cors_flags, cors_options

PAGE, OTHER = "http://127.0.0.1:3000", "http://127.0.0.1:3001"
KEY = {"Authorization": "Bearer one"}
ALLOW = "Access-Control-Allow-"


@pytest.fixture(scope="module")
def server(tiny_model):
    lists = ("--allowed-origins", f'["{PAGE}"]', "--allowed-methods", "GET", "POST")
    flags = ("--allowed-headers", "Authorization", "--api-key", "one")
    with serve(tiny_model, *lists, *flags) as running:
        yield running


def preflight(server, origin=PAGE, method="POST", names="authorization,content-type"):
    asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": names}
    return server.exchange(CHAT, None, {"Origin": origin} | asked, "OPTIONS")


def test_a_preflight_needs_no_key_and_other_options_requests_do(server):
    status, headers, _ = preflight(server)
    assert status == 200 and f"{ALLOW}Credentials" not in headers
    allowed = [headers[ALLOW + name] for name in ("Origin", "Methods", "Headers")]
    assert allowed == [PAGE, "POST", "authorization, content-type"]
    assert server.exchange(CHAT, None, {"Origin": PAGE}, "OPTIONS")[0] == 401


@pytest.mark.parametrize(
    ("asked", "flag"),
    [
        ({"origin": OTHER}, b"--allowed-origins"),
        ({"origin": PAGE + "0"}, b"--allowed-origins"),
        ({"origin": "null"}, b"--allowed-origins"),
        ({"method": "PUT"}, b"--allowed-methods"),
        ({"names": "authorization, x-other"}, b"--allowed-headers"),
    ],
)
def test_a_refused_preflight_names_the_flag(server, asked, flag):
    status, headers, body = preflight(server, **asked)
    assert status == 400 and flag in body and f"{ALLOW}Methods" not in headers


@pytest.mark.parametrize(
    ("path", "body", "key", "expected"),
    [
        (CHAT, conversing(CHAT), KEY, 200),
        (CHAT, conversing(CHAT, stream=True), KEY, 200),
        (CHAT, conversing(CHAT), {}, 401),
        (MESSAGES, {}, KEY, 400),
        ("/nowhere", None, KEY, 404),
    ],
)
def test_answers_streams_and_errors_are_shown_only_to_an_allowed_page(
    server, path, body, key, expected
):
    status, headers, data = server.exchange(path, body, key | {"Origin": PAGE})
    assert (status, headers[f"{ALLOW}Origin"], headers["Vary"]) == (expected, PAGE, "Origin")
    assert "X-Request-Id" in headers["Access-Control-Expose-Headers"]
    assert headers["Content-Type"] == "application/json" or events(data)
    status, headers, _ = server.exchange(path, body, key | {"Origin": OTHER})
    assert (status, headers[f"{ALLOW}Origin"], headers["Vary"]) == (expected, None, "Origin")


@pytest.mark.parametrize(
    ("flags", "origin", "credentials"),
    [
        ([], None, None),
        (["--allowed-origins", "*"], "*", None),
        (["--allowed-origins", '["*"]', "--allow-credentials"], OTHER, "true"),
    ],
)
def test_no_page_is_allowed_until_a_flag_says_so(tiny_model, flags, origin, credentials):
    with serve(tiny_model, *flags) as server:
        asked = preflight(server, OTHER, names="x-stainless-os")
        answered = server.exchange("/v1/models", None, {"Origin": OTHER})
        assert server.exchange("/v1/models", None, {"Origin": "http://\xff"})[0] == 200
    assert (asked[0], answered[0]) == (200 if origin else 400, 200)
    for _, headers, _ in (asked, answered):
        assert (headers[f"{ALLOW}Origin"], headers[f"{ALLOW}Credentials"]) == (origin, credentials)


def test_a_default_port_matches_the_origin_that_a_browser_sends(tiny_model):
    listed = ("HTTPS://A.test:443", "http://b.test:80", "http://c.test:443", "http://d.test:8080")
    allowed = ("https://a.test", "http://b.test", "http://c.test:443", "http://d.test:8080")
    refused = ("http://a.test", "https://b.test", "http://c.test", "http://d.test")
    with serve(tiny_model, "--allowed-origins", *listed) as server:
        assert [preflight(server, origin)[0] for origin in allowed] == [200] * 4
        assert [preflight(server, origin)[0] for origin in refused] == [400] * 4


def origins(*words):
    parser = argparse.ArgumentParser()
    add_cors_flags(parser)
    return cors_options(parser.parse_args(["--allowed-origins", *words]))["allowed_origins"]


def test_a_list_is_json_or_words():
    assert origins(PAGE, OTHER) == origins(f'["{PAGE}", "{OTHER}"]') == (PAGE, OTHER)
    assert origins("[]") == ()
    for word in ("example.com", f"{PAGE}/", f"['{PAGE}']", "[1]", f"{PAGE},{OTHER}", "http://*.a"):
        with one_line_error(ValueError, "--allowed-origins"):
            origins(word)
