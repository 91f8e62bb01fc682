"""`tellask init`: writes a starter project. Its files are in this folder, with `.txt` added to their names."""

import json
import os
from importlib import resources
from pathlib import Path

from ...actors.errors import Refused
from ...topology.export.file_schema import file_schema
from ...topology.wording import listing

_PYTEST_SETTINGS = (
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)


def write_project(folder: Path) -> list[str]:
    """Write the starter project and return the names of its files. Refuses to overwrite any file."""
    templates = sorted((each for each in resources.files(__name__).iterdir() if each.name.endswith(".txt")), key=str)
    files = {each.name.removesuffix(".txt"): each.read_text(encoding="utf-8") for each in templates}
    files["topology.schema.json"] = json.dumps(file_schema(), indent=2) + "\n"
    if any(os.path.lexists(folder / name) for name in _PYTEST_SETTINGS):
        del files["pytest.ini"]  # Our pytest.ini would override the project's own settings.
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise Refused(f"{folder.resolve()} has {listing(taken)} already; name a new folder, as in: tellask init demo")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refused(f"cannot write {error.filename}: {error.strerror}") from None
    return list(files)
