"""Parses a `postgresql://` URL, and separates its passwords so that only the driver sees them."""

import math
import re
from urllib.parse import unquote

from ....actors.errors import StoreError

SCHEMES = ("postgresql://", "postgres://")

# Reject an unescaped @ or / in a password: libpq would take the rest for the host, and quote it in its errors.
_URL = re.compile(
    r"(?P<scheme>\w+://)(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/]*))?@)?(?P<place>[^?@]*)(?:\?(?P<query>[^@]*))?"
)
_SECRETS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
_OWN_PARAMETERS = ("schema", "lease", "timeout")


class Address:
    """A parsed URL. `shown` omits the secrets. `for_driver` also omits tellask's own parameters, such as `schema`."""

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        pairs = [pair for pair in (parts["query"] or "").split("&") if pair] if parts else []
        if parts is None or not url.isprintable() or not all("=" in pair for pair in pairs):
            raise StoreError(
                "the store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE; "
                "within a part, write @ as %40, / as %2F and & as %26"
            )
        query = {unquote(pair.partition("=")[0]): pair for pair in pairs}
        values = {name: unquote(pair.partition("=")[2]) for name, pair in query.items()}
        base = parts["scheme"] + (f"{parts['user']}@" if parts["user"] else "") + parts["place"]

        def without(names: tuple[str, ...]) -> str:
            kept = "&".join(pair for name, pair in query.items() if name.lower() not in names)
            return f"{base}?{kept}" if kept else base

        self.shown = without(_SECRETS)
        self.for_driver = without(_SECRETS + _OWN_PARAMETERS)
        self.secrets = {"password": unquote(parts["password"])} if parts["password"] else {}
        for name, value in values.items():
            if name.lower() in _SECRETS + _OWN_PARAMETERS and not name.islower():
                raise self._wrong(f"write the parameter {name} in lower case")
            if name in _SECRETS:
                self.secrets[name] = value
        self.schema = values.get("schema", "tellask")
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self.schema):
            raise self._wrong("schema must be up to 63 lower-case letters, digits and underscores, with no digit first")
        self.lease_seconds = self._seconds("lease", values.get("lease", "10"))
        self.timeout_seconds = self._seconds("timeout", values.get("timeout", "30"))

    def _seconds(self, name: str, value: str) -> float:
        try:
            seconds = float(value)
        except ValueError:
            seconds = math.nan
        if not 1 <= seconds <= 3600:
            raise self._wrong(f"{name} must be a number of seconds from 1 to 3600")
        return seconds

    def _wrong(self, cause: str) -> StoreError:
        return StoreError(f"cannot open the store {self.shown}: {cause}")
