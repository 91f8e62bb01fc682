"""`tellask show`."""

import hashlib
import re
import sys

from ...actors.errors import UnknownSession
from ..files.outputs import STANDARD_OUTPUT, require_writable, write_atomically
from ..system import default_store
from ..viewer.page import saved_page
from .archive import existing, log_of
from .text import inert

_NAME_CHARACTERS = 60


def show(store: str | None, session: str | None, output: str | None) -> None:
    with existing(store) as system:
        if session is None:
            if not (sessions := system.sessions().get()):
                raise UnknownSession("the store has no sessions")
            session = sessions[0].session
        path = output or _file_name(session)
        if path not in STANDARD_OUTPUT:
            require_writable(path, default_store() if store is None else store)
        page = saved_page(session, log_of(system, session, follow=False))
    if path in STANDARD_OUTPUT:
        sys.stdout.buffer.write(page)
        sys.stdout.buffer.flush()
    else:
        write_atomically(path, page)
        print(inert(path))


def _file_name(session: str) -> str:
    """An id can be any text. One that had to change gets a checksum, so that two sessions do not share a file."""
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", session)[:_NAME_CHARACTERS].strip("._-")
    if name != session:
        name = f"{name or 'session'}-{hashlib.blake2b(session.encode(), digest_size=4).hexdigest()}"
    return f"{name}.html"
