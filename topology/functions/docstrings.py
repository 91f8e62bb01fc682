"""A Google-style docstring, split into what describes a function and what describes each parameter."""

import inspect
import re

_HEADING = re.compile(r"(?:Args|Arguments|Parameters|Keyword Args|Keyword Arguments):")
_ENTRY = re.compile(r"(\w+)\s*(?:\(.*?\))?\s*:(.*)")


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """Return the docstring without its Args section, and that section's text for each parameter."""
    kept: list[str] = []
    entries: dict[str, str] = {}
    heading_indent: int | None = None
    entry_indent, name = 0, None
    for line in inspect.cleandoc(docstring).splitlines():
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if _HEADING.fullmatch(text):
            heading_indent, name = indent, None
        elif heading_indent is None or (text and indent <= heading_indent):
            heading_indent = None
            kept.append(line)
        elif (entry := _ENTRY.fullmatch(text)) and (name is None or indent <= entry_indent):
            entry_indent, name = indent, entry[1]
            entries[name] = entry[2].strip()
        elif name is not None:
            entries[name] = f"{entries[name]} {text}".strip()
        else:
            kept.append(line)
    return "\n".join(kept).strip(), entries
