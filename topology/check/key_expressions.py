"""The check on an entity's `key`. It is an expression, which people often write as if it were the key itself."""

import re

from .. import templates
from ..entity_keys import entity_key
from ..errors import TemplateError
from ..rules import ALWAYS_AVAILABLE
from ..wording import excerpt, listing, suggest

_LOOKS_LIKE_A_KEY = re.compile(r"\w[\w@.:/-]*")


def mistake_in_key(source: templates.Source) -> str | None:
    """What is wrong with the expression, as far as that can be known without a caller."""
    if isinstance(source, str) and source.lower() in ("true", "false"):
        return "'key' is an expression, such as input.id; to let a model choose the key, write 'any_key: true'"
    hint = ""
    paths = tuple(f"{name}." for name in ALWAYS_AVAILABLE)
    if isinstance(source, str) and _LOOKS_LIKE_A_KEY.fullmatch(source) and not source.startswith(paths):
        hint = f"""; 'key' is an expression, such as input.id, so write a fixed key as "'{source}'\""""
    try:
        used = templates.names(source, expression=True)
        if unknown := sorted(set(used).difference(ALWAYS_AVAILABLE)):
            meant = suggest(unknown[0], ALWAYS_AVAILABLE)
            return f"unknown name {unknown[0]!r}{meant or f'; there are {listing(ALWAYS_AVAILABLE)}{hint}'}"
        # A number such as 1_000 or 10-3 evaluates to other text than was typed.
        if (
            isinstance(source, str)
            and not used
            and (key := entity_key(templates.evaluate(source, {}))) != source
            and hint
        ):
            return f"{excerpt(source)} gives the key {key!r}{hint}"
    except (TemplateError, ValueError) as error:
        return f"{error}{hint}"
    return None
