"""Says what is wrong with JSON text, in the words of someone who typed it."""

import json
import re

_TRAILING_COMMA = re.compile(r",\s*[]}]")
_CAUSES = {
    r"//|/\*|#": "it has no comments",
    "```": "remove the Markdown fence",
    "['\u2018\u2019\u201c\u201d]": 'text goes in straight double quotes (")',
    r"(?:True|False|None|TRUE|FALSE|NULL)\b": "write true, false and null",
    "\xa0": "this is a no-break space (U+00A0)",
    "\ufeff": "this is a byte order mark, as where two files were joined",
    r"\Z": "it ends before its value is complete",
}


def explain(error: json.JSONDecodeError) -> json.JSONDecodeError:
    """The same error, with a plainer cause and at the place to mend."""
    text, position = error.doc, error.pos
    # Before 3.13, Python points at the bracket after a trailing comma.
    comma = text.rfind(",", 0, position + 1)
    if comma >= 0 and (found := _TRAILING_COMMA.match(text, comma)) and position < found.end():
        return json.JSONDecodeError("a comma cannot come last", text, comma)
    cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
    if error.msg.startswith("Invalid control"):
        cause = "a quote is not closed, or the text holds a line end or a tab; write those as \\n and \\t"
    elif error.msg.startswith("Invalid \\escape"):
        cause = "write a backslash as \\\\"
    elif error.msg.startswith(("Expecting", "Extra")):
        cause = next((plain for start, plain in _CAUSES.items() if re.match(start, text[position:][:8])), cause)
    return json.JSONDecodeError(cause, text, min(position, len(text.rstrip("\n"))))
