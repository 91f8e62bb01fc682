"""The error for an optional feature whose packages are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..actors.errors import Refused

_PACKAGES = {
    "server": "starlette uvicorn prometheus-client watchfiles",
    "a2a": "starlette uvicorn prometheus-client watchfiles 'a2a-sdk[http-server]>=1.4,<2'",
    "mcp": "'mcp>=2.4,<3'",
    "postgres": "'psycopg[binary]'",
    "ray": "ray",
    "xlsx": "openpyxl",
}


@contextmanager
def extra(name: str, needed_for: str) -> Iterator[None]:
    """Wrap the imports of an optional feature, to turn `ImportError` into advice on what to install."""
    try:
        yield
    except ImportError as error:
        raise missing_extra(name, needed_for, str(error)) from None


def missing_extra(name: str, needed_for: str, why: str) -> Refused:
    return Refused(
        f"{needed_for} needs tellask's extra `{name}` ({why}); install it with: pip install {_PACKAGES[name]}"
    )
