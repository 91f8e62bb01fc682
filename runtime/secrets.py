"""Checks the `secrets` that a caller gives, and keeps them out of the Python log."""

import logging
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ..actors.errors import Refused
from ..actors.kernel.actor import logger
from ..actors.masking import SHORTEST_SECRET, forms_of
from ..actors.secrets.secrets import NO_SECRETS, Secrets
from ..actors.secrets.text import ANY_MASK

GivenSecrets: TypeAlias = Sequence[str | re.Pattern[str]]


def checked_secrets(given: GivenSecrets) -> Secrets:
    """No error here quotes what was given."""
    if not isinstance(given, list | tuple):
        raise Refused(f"secrets must be a list of strings and compiled patterns, not a {type(given).__name__}")
    for number, secret in enumerate(given, 1):
        if fault := fault_of(secret):
            raise Refused(f"secret {number} of {len(given)} {fault}")
    strings = [each for each in given if isinstance(each, str)]
    return Secrets(forms_of(strings), [each for each in given if not isinstance(each, str)]) if given else NO_SECRETS


def fault_of(secret: object) -> str | None:
    if isinstance(secret, str):
        if len(secret.strip()) < SHORTEST_SECRET:
            return f"has fewer than {SHORTEST_SECRET} characters, so masking it would garble other text"
        if ANY_MASK.search(secret):
            return "holds a mask, which is what takes a secret's place"
        return "is not valid Unicode" if secret.encode(errors="ignore").decode() != secret else None
    if not isinstance(secret, re.Pattern):
        return f"is a {type(secret).__name__}, and not a string or a compiled pattern"
    if not isinstance(secret.pattern, str):
        return "is a pattern for bytes; compile it from a string"
    return "is a pattern that matches the empty string" if secret.search("") else None


def mask_python_log(secrets: Secrets) -> Callable[[], object]:
    """Until what this gives is called. The logger is the whole process's, so all its records are masked meanwhile."""
    logger.addFilter(_mask_record)
    _in_use[key := object()] = secrets
    return partial(_in_use.pop, key, None)


_in_use: dict[object, Secrets] = {}


def _mask_record(record: logging.LogRecord) -> bool:
    for secrets in tuple(_in_use.values()):
        if secrets.are_in(message := record.getMessage()):
            record.msg, record.args = secrets.mask(message), ()
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else record.exc_text
        if secrets.are_in(trace):  # A handler could read the secret from the exception itself.
            record.exc_info, record.exc_text = None, secrets.mask(trace)
    return True
