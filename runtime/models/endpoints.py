"""A model's URL and credentials, resolved from its spec and the environment."""

import base64
import ipaddress
import os
import re
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from ...actors.errors import Refused
from ...topology.specs import ModelSpec, Provider
from ...topology.wording import public_url
from ..variables import Variables
from .quirks import PROVIDERS, ROUTES, Protocol

# Later versions of the API drop `temperature`, and compatible servers implement this version.
_ANTHROPIC_VERSION = "2023-06-01"
_OLLAMA_PORT = 11434
_HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True, repr=False)
class Endpoint:
    """All that identifies a model at a provider. `headers` holds the key, so it must never be shown or stored."""

    provider: Provider
    name: str
    url: str
    headers: tuple[tuple[str, str], ...]
    timeout: float
    protocol: Protocol | None = None
    """The protocol that the user chose, if any. It is never changed."""
    routed: Protocol | None = None
    """The protocol whose path the base URL ends with, if any. The server's errors can still switch to another."""

    def __repr__(self) -> str:
        return f"<Endpoint {self}>"

    def __str__(self) -> str:
        return self.described(self.default_protocol)

    def described(self, protocol: Protocol) -> str:
        return f"{self.provider}/{self.name} at {public_url(self.url_for(protocol))}"

    def url_for(self, protocol: Protocol) -> str:
        """The URL for a protocol. `self.url` ends with the path of the provider's first protocol, which is replaced."""
        url, first = urlsplit(self.url), PROVIDERS[self.provider].protocols[0]
        return url._replace(path=url.path.removesuffix(ROUTES[first]) + ROUTES[protocol]).geturl()

    @property
    def default_protocol(self) -> Protocol:
        defaults = PROVIDERS[self.provider]
        own = defaults.own_protocol if self.official else None
        return self.protocol or self.routed or own or defaults.protocols[0]

    @property
    def official(self) -> bool:
        """Whether this is the vendor's own service, rather than another that speaks its protocol."""
        return _is_official(self.provider, urlsplit(self.url))

    @property
    def local(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        try:
            return ipaddress.ip_address(host).is_loopback
        except ValueError:
            return host == "localhost"


def endpoint(spec: ModelSpec) -> Endpoint:
    """Resolve a spec against the environment as it is now, or raise `Refused`."""
    try:
        url, routed = _url(spec)
        headers = _headers(spec, url)
    except Refused as error:
        raise Refused(f"{spec.provider}/{spec.name}: {error}") from None
    url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
    protocol = spec.protocol or ("responses" if routed == "responses" else None)
    return Endpoint(
        spec.provider, spec.name, url.geturl(), tuple(sorted(headers.items())), spec.timeout, protocol, routed
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _filled(text: str) -> str:
    return Variables("it", strip=True).fill(text)


def _is_official(provider: Provider, url: SplitResult) -> bool:
    # Matches api.openai.com, and also regional hosts such as eu.api.openai.com.
    return provider != "ollama" and f".{url.hostname}".endswith(f".api.{provider}.com")


def _url(spec: ModelSpec) -> tuple[SplitResult, Protocol | None]:
    """The URL for the provider's first protocol, and the protocol whose path the user's URL ended with, if any."""
    defaults = PROVIDERS[spec.provider]
    given = (spec.base_url or "").strip()
    text = _filled(given) or _variable(defaults.url_variable) or defaults.url
    try:
        url = _ollama_url(text) if spec.provider == "ollama" else urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"\s", text)
        (url.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        source = "the base URL" if spec.base_url else defaults.url_variable
        shown = "" if re.search(r"[@?]", text) else f", not {given or text!r}"
        raise Refused(f"{source} must be an address such as http://127.0.0.1:8080/v1{shown}")

    path = url.path.rstrip("/")
    routed = next((each for each in defaults.protocols if path.endswith(ROUTES[each])), None)
    if routed:
        path = path.removesuffix(ROUTES[routed])
    # Services that speak OpenAI's protocols put them under paths of their own, such as /v1beta/openai.
    elif not (path if spec.provider == "openai" else path.endswith("/v1")):
        path += "/v1"
    return url._replace(path=path + ROUTES[defaults.protocols[0]]), routed


def _ollama_url(text: str) -> SplitResult:
    """Parse OLLAMA_HOST. It is also the server's listen address, so parts may be missing or the host a wildcard."""
    text = text.strip("\"'")
    bare = "://" not in text
    if bare and text.count(":") > 1 and re.fullmatch(r"[0-9A-Fa-f:]+", text):
        text = f"[{text}]"
    url = urlsplit(f"http://{text}" if bare else text)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.hostname or "", url.hostname or "")
    port = _OLLAMA_PORT if bare and url.port is None else url.port
    user, at, _ = url.netloc.rpartition("@")
    return url._replace(
        netloc=user + at + (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")
    )


def _headers(spec: ModelSpec, url: SplitResult) -> dict[str, str]:
    headers = _key_header(spec)
    if spec.provider == "anthropic":
        headers["anthropic-version"] = _ANTHROPIC_VERSION
    if spec.provider == "openai":
        for name, variable in (("openai-organization", "OPENAI_ORG_ID"), ("openai-project", "OPENAI_PROJECT_ID")):
            if value := _variable(variable):
                headers[name] = _header_value(value, variable)
    if url.username or url.password:
        login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    for name, value in (spec.headers or {}).items():
        if not _HEADER_NAME.fullmatch(name):
            # Show only the first word: the usual mistake is to give a whole header line, which includes the key.
            raise Refused(f"the header name that starts with {re.split('[: ]', name)[0]!r} is not valid in HTTP")
        headers[name.lower()] = _header_value(_filled(value).strip(), f"the header {name}")
    if _is_official(spec.provider, url) and headers.keys().isdisjoint(("authorization", "x-api-key")):
        raise Refused(f"there is no API key: set {' or '.join(PROVIDERS[spec.provider].key_variables)}")
    return headers


def _key_header(spec: ModelSpec) -> dict[str, str]:
    for variable in (spec.api_key_env,) if spec.api_key_env else PROVIDERS[spec.provider].key_variables:
        if key := _header_value(_variable(variable), variable):
            if spec.provider == "anthropic" and variable != "ANTHROPIC_AUTH_TOKEN":
                return {"x-api-key": key}
            return {"authorization": f"Bearer {key}"}
    if not spec.api_key_env:
        return {}
    if re.fullmatch(r"[A-Z0-9_]+|\w{1,24}", spec.api_key_env):
        raise Refused(f"there is no API key: set {spec.api_key_env}, which api_key_env names")
    raise Refused("api_key_env must be the name of an environment variable that holds the key, not the key itself")


def _header_value(value: str, source: str) -> str:
    if not _HEADER_VALUE.fullmatch(value):
        raise Refused(f"{source} holds a line break or another character that an HTTP header cannot carry")
    return value
