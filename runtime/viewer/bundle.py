"""Joins JavaScript modules into one script, since a saved page can load none. This way the package needs no build.

The modules keep to `import { names } from "./name.js"` and to `export` before a declaration, and have no cycle.
"""

import re
from collections.abc import Callable

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:const|class|function|async function) (\w+))", re.MULTILINE)


def bundle(entry: str, read: Callable[[str], str]) -> str:
    """Each module gets a scope of its own, after those that it imports."""
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        source = read(name)
        for _, imported in _IMPORT.findall(source):
            if imported not in modules:
                add(imported)
        body = _EXPORT.sub("", _IMPORT.sub(r"const \1 = $\2;", source))
        modules[name] = f"const ${name} = (() => {{\n{body}return {{ {', '.join(_EXPORT.findall(source))} }};\n}})();\n"

    add(entry)
    return "".join(modules.values())
