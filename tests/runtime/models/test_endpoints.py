import subprocess
import sys

import pytest

from tellask.actors.errors import Refused
from tellask.runtime.models.client import proxy_for
from tellask.runtime.models.providers import endpoint, parse_model
from tellask.topology.specs import ModelSpec

KEY = "sk-not-a-real-key"
VERSION = {"anthropic-version": "2023-06-01"}
BEARER = {"authorization": f"Bearer {KEY}"}
LOCAL = "http://127.0.0.1:8080"


@pytest.fixture
def resolve(monkeypatch):
    """Resolves a spec in an environment that holds only the given variables. Nothing is sent anywhere."""

    def resolve(provider, environment, **options):
        monkeypatch.setattr("os.environ", environment)
        try:
            found = endpoint(ModelSpec(provider=provider, name="m", **options))
            resolve.proxy = proxy_for(found)
            return found
        finally:
            monkeypatch.undo()

    return resolve


@pytest.mark.parametrize(
    ("text", "provider", "name"),
    [
        ("openai/gpt-5.4-mini", "openai", "gpt-5.4-mini"),
        ("anthropic/claude-haiku-5-5", "anthropic", "claude-haiku-5-5"),
        ("ollama/hf.co/org/model:Q4", "ollama", "hf.co/org/model:Q4"),
    ],
)
def test_a_model_is_named_by_its_provider_and_the_rest(text, provider, name):
    assert parse_model(text, LOCAL) == ModelSpec(provider=provider, name=name, base_url=LOCAL)


@pytest.mark.parametrize("text", ["gpt-5", "", "openai/", "google/gemini", "/x"])
def test_any_other_name_is_refused_with_the_forms_that_work(text):
    with pytest.raises(Refused, match="write openai/NAME, anthropic/NAME or ollama/NAME"):
        parse_model(text)


@pytest.mark.parametrize(
    ("provider", "base_url", "url"),
    [
        ("openai", None, "https://api.openai.com/v1/chat/completions"),
        ("openai", "http://h:1", "http://h:1/v1/chat/completions"),
        ("openai", "http://h:1/", "http://h:1/v1/chat/completions"),
        ("openai", "http://h:1/v1/", "http://h:1/v1/chat/completions"),
        ("openai", "https://h/v1beta/openai/", "https://h/v1beta/openai/chat/completions"),
        ("openai", "https://h/v1/chat/completions", "https://h/v1/chat/completions"),
        ("openai", "https://h/d/x?api-version=1", "https://h/d/x/chat/completions?api-version=1"),
        ("anthropic", None, "https://api.anthropic.com/v1/messages"),
        ("anthropic", "http://h:1", "http://h:1/v1/messages"),
        ("anthropic", "http://h:1/v1/", "http://h:1/v1/messages"),
        ("anthropic", "https://h/anthropic", "https://h/anthropic/v1/messages"),
        ("ollama", None, "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama", "http://h:1/v1", "http://h:1/v1/chat/completions"),
        ("ollama", "h", "http://h:11434/v1/chat/completions"),
        ("ollama", "h:1", "http://h:1/v1/chat/completions"),
        ("ollama", ":1", "http://127.0.0.1:1/v1/chat/completions"),
        ("ollama", '"0.0.0.0"', "http://127.0.0.1:11434/v1/chat/completions"),
        ("ollama", "::", "http://[::1]:11434/v1/chat/completions"),
        ("ollama", "[::1]:1", "http://[::1]:1/v1/chat/completions"),
        ("ollama", "https://h/ollama/", "https://h/ollama/v1/chat/completions"),
    ],
)
def test_a_base_url_resolves_alike_from_the_spec_and_the_environment(resolve, provider, base_url, url):
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}
    variable = "OLLAMA_HOST" if provider == "ollama" else f"{provider.upper()}_BASE_URL"
    assert resolve(provider, keys, base_url=base_url).url == url
    assert resolve(provider, {**keys, variable: base_url or ""}).url == url


def test_a_base_url_may_name_variables(resolve):
    assert resolve("openai", {"PORT": "8080"}, base_url="http://127.0.0.1:${PORT}").url.startswith(f"{LOCAL}/v1")


def test_the_spec_wins_over_the_environment(resolve):
    assert resolve("openai", {"OPENAI_BASE_URL": "http://other"}, base_url=LOCAL).url.startswith(LOCAL)


@pytest.mark.parametrize(
    ("provider", "environment", "options", "headers"),
    [
        ("openai", {"OPENAI_API_KEY": f" {KEY}\n"}, {}, BEARER),
        (
            "openai",
            {"OPENAI_API_KEY": KEY, "OPENAI_ORG_ID": "o", "OPENAI_PROJECT_ID": "p"},
            {},
            {**BEARER, "openai-organization": "o", "openai-project": "p"},
        ),
        ("openai", {"OPENAI_API_KEY": "other", "MINE": KEY}, {"api_key_env": "MINE"}, BEARER),
        ("openai", {}, {"base_url": LOCAL}, {}),
        ("openai", {}, {"headers": {"Authorization": f"Bearer {KEY}"}}, BEARER),
        ("openai", {"GATEWAY_KEY": f"{KEY}\n"}, {"headers": {"Authorization": "Bearer ${GATEWAY_KEY}"}}, BEARER),
        ("anthropic", {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_AUTH_TOKEN": "t"}, {}, {"x-api-key": KEY, **VERSION}),
        ("anthropic", {"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": KEY}, {}, {**BEARER, **VERSION}),
        (
            "anthropic",
            {"ANTHROPIC_BASE_URL": LOCAL},
            {"headers": {"Anthropic-Version": "2"}},
            {"anthropic-version": "2"},
        ),
        ("ollama", {"OPENAI_API_KEY": KEY}, {}, {}),
        ("ollama", {"MINE": KEY}, {"api_key_env": "MINE"}, BEARER),
        ("ollama", {}, {"base_url": "http://me:p%40ss@h"}, {"authorization": "Basic bWU6cEBzcw=="}),
    ],
)
def test_keys_come_from_the_usual_variables(resolve, provider, environment, options, headers):
    assert dict(resolve(provider, environment, **options).headers) == headers


@pytest.mark.parametrize(
    ("provider", "environment", "options", "message"),
    [
        ("openai", {}, {}, "openai/m: there is no API key: set OPENAI_API_KEY"),
        ("openai", {}, {"base_url": "https://eu.api.openai.com/v1"}, "set OPENAI_API_KEY"),
        ("anthropic", {"ANTHROPIC_API_KEY": " "}, {}, "set ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN"),
        ("openai", {"OPENAI_API_KEY": KEY}, {"base_url": LOCAL, "api_key_env": "MINE"}, "set MINE"),
        ("openai", {}, {"api_key_env": KEY}, "not the key itself"),
        ("openai", {"OPENAI_API_KEY": f"{KEY}\nx"}, {}, "OPENAI_API_KEY holds a line break"),
        ("openai", {"OPENAI_BASE_URL": "localhost:8080"}, {}, "OPENAI_BASE_URL must be .*, not 'localhost:8080'"),
        ("openai", {}, {"base_url": f"ftp://me:{KEY}@h"}, "the base URL must be an address"),
        ("openai", {}, {"base_url": "http://a..b"}, "the base URL must be an address"),
        ("ollama", {"OLLAMA_HOST": "h:port"}, {}, "OLLAMA_HOST must be an address"),
        ("ollama", {}, {"headers": {f"x-key: {KEY}": ""}}, "header name that starts with 'x-key'"),
        ("ollama", {}, {"headers": {"x-key": "${NO_SUCH_KEY}"}}, "needs the environment variable NO_SUCH_KEY"),
        ("ollama", {"HOST": f"a {KEY}"}, {"base_url": "http://${HOST}"}, "must be an address"),
        ("ollama", {}, {"headers": {"x-key": f"{KEY}\r\nx: y"}}, "the header x-key holds a line break"),
    ],
)
def test_a_missing_or_malformed_setting_is_named_and_no_key_is(resolve, provider, environment, options, message):
    with pytest.raises(Refused, match=message) as caught:
        resolve(provider, environment, **options)
    assert KEY not in str(caught.value)


def test_endpoints_are_equal_only_under_the_same_key_and_never_show_it(resolve):
    url = f"http://h/v1?key={KEY}"
    one, same, other = (resolve("openai", {"OPENAI_API_KEY": key}, base_url=url) for key in (KEY, KEY, "other"))
    assert len({one, same, other}) == 2
    assert repr(one) == "<Endpoint openai/m at http://h/v1/chat/completions>"


@pytest.mark.parametrize(
    ("url", "environment", "proxy"),
    [
        ("https://h", {"HTTPS_PROXY": "http://p:1", "HTTP_PROXY": "http://p:2"}, "http://p:1"),
        ("http://h", {"all_proxy": "p:3"}, "http://p:3"),
        ("https://a.corp:8443", {"HTTPS_PROXY": "http://p:1", "NO_PROXY": ".corp"}, None),
        ("http://localhost:1", {"HTTP_PROXY": "http://p:2"}, None),
    ],
)
def test_the_proxy_variables_choose_a_proxy(resolve, url, environment, proxy):
    resolve("openai", environment, base_url=url)
    assert resolve.proxy == proxy


def test_resolving_a_model_does_not_import_aiohttp():
    code = "import sys, tellask.runtime.models.providers; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
