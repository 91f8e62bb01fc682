"""What to say when an optional part's packages are missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..actors.errors import Refused

_PACKAGES = {
    "server": "starlette uvicorn",
    "a2a": "starlette uvicorn 'a2a-sdk[http-server]>=1.4,<2'",
    "postgres": "'psycopg[binary]'",
    "ray": "ray",
    "otel": "opentelemetry-api",
}


@contextmanager
def extra(name: str, needed_for: str) -> Iterator[None]:
    """Around the imports of an extra."""
    try:
        yield
    except ImportError as error:
        raise Refused(
            f"{needed_for} needs tellask's extra `{name}` ({error}); install it with: pip install {_PACKAGES[name]}"
        ) from None
