"""Finds the source of the user's modules: those that are not installed, and so may be missing on a worker."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ...actors.message import Frozen
from ...topology.load.imports import folder_of, meaning_of

_NEVER_SENT = {__name__.partition(".")[0], "__main__", *sys.stdlib_module_names}
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


class Source(Frozen, frozen=True):
    name: str
    file: str | None = None
    text: bytes = b""
    locations: tuple[str, ...] | None = None
    """A package's `__path__`."""
    folder: str | None = None
    """If the module lies beside a topology file, that file's folder."""
    alias_of: str | None = None
    """If this is only a second name for a module, the module's own name."""


class Sources:
    """Reads each file once, so that all workers run the same code, even if the file is edited meanwhile."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Source, tuple[str, ...]]] = {}

    def needed_by(self, modules: Iterable[str]) -> tuple[Source, ...]:
        """Those modules and all that their import statements lead to, also the statements inside functions."""
        found, seen, names = [], set(), list(modules)
        while names:
            if not (name := names.pop()) or name in seen:
                continue
            seen.add(name)
            names.append(name.rpartition(".")[0])
            if name not in self._known and (read := _read(name)):
                self._known.setdefault(name, (read, tuple(_imports(read))))
            if name in self._known:
                source, imports = self._known[name]
                found.append(source)
                names += imports
        return tuple(sorted(found, key=lambda source: source.name))


def _read(name: str) -> Source | None:
    folder = folder_of(name)
    if name.partition(".")[0] in _NEVER_SENT or (folder and "." not in name) or (spec := _spec(name)) is None:
        return None
    locations = None if spec.submodule_search_locations is None else tuple(spec.submodule_search_locations)
    file = spec.origin if spec.has_location else None
    path = file or next(iter(locations or ()), None)
    if path is None or (file and not file.endswith(".py")) or (not folder and _is_installed(path)):
        return None
    if spec.name != name and spec.name in sys.modules:
        return Source(name, folder=folder, alias_of=spec.name)
    return Source(name, file, Path(file).read_bytes() if file else b"", locations, folder)


def _is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def _spec(name: str) -> ModuleSpec | None:
    """Unlike importlib's own search, this runs no parent package."""
    if loaded := getattr(sys.modules.get(name), "__spec__", None):
        return loaded if isinstance(loaded, ModuleSpec) else None
    parent = name.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if not parent:
            return importlib.util.find_spec(name)
        if (above := _spec(parent)) and above.submodule_search_locations:
            return PathFinder.find_spec(name, list(above.submodule_search_locations))
    return None


def _imports(source: Source) -> Iterator[str]:
    """Every name that may be a module which this one imports."""
    if source.alias_of:
        yield source.alias_of
    package = source.name.rpartition(".")[0] if source.locations is None else source.name
    with suppress(SyntaxError):  # It may never be imported, and if it is, the worker reports the mistake.
        for node in ast.walk(ast.parse(source.text)):
            if isinstance(node, ast.Import):
                yield from (meaning_of(alias.name, source.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    base = base if node.level else meaning_of(base, source.name)
                    yield from (f"{base}.{alias.name}" for alias in node.names)
