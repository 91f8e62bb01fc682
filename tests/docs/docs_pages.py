"""The manual's pages, and the fenced blocks in them."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str
    file: str | None
    """The name that its first line gives it, as in `# steps.py`, or the sentence before it: "Save it as `a.py`:"."""

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def read(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    for found in FENCE.finditer(read(page)):
        before, text = found.string[: found.start()], textwrap.dedent(found[3])
        named = re.match(r"# (\w+\.(?:py|yaml))\n", text) or re.search(r"[Ss]ave [\w ]+ as `([\w.]+)`:\n\n\Z", before)
        yield Block(page, before.count("\n") + 2, found[2], text, named and named[1])


def blocks(language, pages=PAGES):
    return [block for page in pages for block in blocks_of(page) if block.language == language]
