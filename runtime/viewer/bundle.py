"""Joins JavaScript modules into one script, since a saved page can load none. This way the package needs no build.

The modules keep to `import { names } from "RELATIVE_PATH.js"` and to `export` before a declaration, and have no cycle.
"""

import posixpath
import re
from collections.abc import Callable

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "(\.[\w./]+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:const|class|function|async function) (\w+))", re.MULTILINE)


def bundle(entry: str, read: Callable[[str], str]) -> str:
    """Each module gets a scope of its own, after those that it imports."""
    modules: dict[str, str] = {}

    def add(path: str) -> str:
        """Gives the name of the constant that holds the module's exports."""
        name, folder = "$" + path.replace("/", "$"), posixpath.dirname(path)
        if name not in modules:
            source = read(path)
            body = _IMPORT.sub(lambda found: f"const {found[1]} = {add(_resolved(folder, found[2]))};", source)
            exports = ", ".join(_EXPORT.findall(source))
            modules[name] = f"const {name} = (() => {{\n{_EXPORT.sub('', body)}return {{ {exports} }};\n}})();\n"
        return name

    add(entry)
    return "".join(modules.values())


def _resolved(folder: str, relative: str) -> str:
    return posixpath.normpath(posixpath.join(folder, relative))
