"""Who may use the server: keys, and web pages."""

from urllib.parse import urlsplit

import pytest
from serving import error_in, served

from outlines_mlx.server.access import guards

REBOUND = {"host": "page.example:8080", "origin": "http://page.example:8080"}


def tokenize(client, headers):
    return client.http.post("/tokenize", json={"prompt": "a"}, headers=headers)


def test_pages_on_other_origins_cannot_post(client):
    page = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}
    preflight = client.http.options("/v1/completions", headers=page)
    assert "access-control-allow-origin" not in preflight.headers
    unasked = {"content-type": "text/plain"}
    response = client.http.post("/v1/completions", content=b'{"prompt": "a"}', headers=unasked)
    assert "application/json" in error_in(response, 415)["message"]


def test_the_key_guards_all_but_health(model):
    with served(model, api_key="open sesame") as client:
        assert urlsplit(client.url).hostname == "127.0.0.1"
        assert client.http.get("/health").status_code == 200
        for path in ("/v1/models", "/v1/models/tiny", "/tokenizer_info"):
            assert error_in(client.http.get(path), 401)["code"] == "invalid_api_key"
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            for header in (b"Bearer", b"Bearer wrong", b"Bearer \xe9", b"Basic open sesame"):
                assert error_in(client.http.post(path, headers={b"authorization": header}), 401)
        client.http.headers["authorization"] = "Bearer open sesame"
        assert client.choice(max_tokens=1)["finish_reason"] == "length"
        assert tokenize(client, REBOUND).status_code == 200


@pytest.mark.parametrize(
    "host", ["page.example:8080", "page.example", "localhost.example", "127.0.0.1.example", "[x"]
)
def test_a_page_that_rebinds_its_name_cannot_post(client, host):
    for origin in (f"http://{host}", "null"):
        for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
            response = client.http.post(path, json={}, headers={"host": host, "origin": origin})
            assert error_in(response, 403)["code"] == "host_not_allowed"


@pytest.mark.parametrize("path", ["/tokenizer_info", "/v1/models", "/v1/models/tiny"])
def test_a_page_that_rebinds_its_name_cannot_read(client, path):
    for host in ("page.example:8080", "internal.example", "[x"):
        response = client.http.get(path, headers={"host": host})
        assert error_in(response, 403)["code"] == "host_not_allowed"
    for host in ("localhost:8080", "127.0.0.1", "host.docker.internal:8080"):
        assert client.http.get(path, headers={"host": host}).status_code != 403


@pytest.mark.parametrize(
    "host", ["localhost:8080", "LocalHost.", "app.localhost", "127.0.0.1:8080", "[::1]:8080"]
)
def test_names_of_this_machine_are_let_in(client, host):
    for origin in (f"http://{host}", "null"):
        assert tokenize(client, {"host": host, "origin": origin}).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "models.example"},
        {"host": "models.example", "origin": "https://models.example"},
        {"host": "container.example:8080", "origin": "http://localhost:3000"},
        {"host": "127.0.0.1:8080", "origin": "http://models.example"},
    ],
)
def test_what_a_reverse_proxy_passes_on_is_let_in(client, headers):
    assert tokenize(client, headers).status_code == 200


def test_a_server_on_another_address_takes_any_name():
    assert guards(None, is_loopback=False) == []
