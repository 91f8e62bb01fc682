"""Resolves `module:name` references.

The modules beside a topology file are imported as submodules of a synthetic package, one for each folder. So modules of
the same name in two folders do not clash, and `sys.path` is left alone. These modules get their own `__import__`, which
redirects a plain `import helpers` to that package. importlib does the rest, including locking.
"""

import builtins
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import machinery
from importlib.abc import Loader
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import BadModule, BadReference
from ..wording import excerpt, suggest

_PREFIX = "_tellask_"
_PACKAGE = re.compile(_PREFIX + r"[0-9a-f]{16}\.")


def resolve(reference: str, folder: Path | None) -> object:
    """The object that `module:name` names, looked for in `folder` and then on the normal path.

    Raises `BadReference`, or its subclass `BadModule` if the fault is the module's.
    """
    module_name, _, attributes = reference.partition(":")
    if not _is_dotted(module_name) or not _is_dotted(attributes) or module_name.endswith(".py"):
        raise BadReference(_malformed(reference))
    found: object = _import(module_name, folder)
    _remember_source(found, _real_path(folder))
    owner = module_name
    for attribute in attributes.split("."):
        try:
            found = getattr(found, attribute)
        except AttributeError:
            hint = suggest(attribute, (name for name in dir(found) if not name.startswith("__")))
            raise BadReference(f"{owner!r} has no {attribute!r}{hint}") from None
        except Exception as error:
            raise BadReference(f"getting {reference!r} failed:\n{_user_traceback(error)}") from None
        owner += f".{attribute}"
    return found


def warn_of_edits(folder: Path | None) -> None:
    """Warn of each module that this folder's topologies have used, and whose file has changed since it ran."""
    for file, (module, spec, digest) in list(_sources.get(_real_path(folder), {}).items()):
        is_current = sys.modules.get(module.__name__) is module and module.__spec__ is spec
        if is_current and _digest(file) not in (digest, None):
            advice = "so its old code still runs; restart the process to use the new"
            warnings.warn(f"{file} has changed since it was imported, {advice}", RuntimeWarning, stacklevel=3)


def folder_of(module: str) -> str | None:
    """The path of the topology folder that a module was imported from, or None for any other module."""
    folder = _folders.get(module.partition(".")[0])
    return folder.path if folder else None


def meaning_of(name: str, importer: str) -> str:
    """The full name of the module that `import name` loads when it runs inside the module `importer`."""
    folder = _folders.get(importer.partition(".")[0])
    return f"{folder.package}.{name}" if folder and folder.holds(name.partition(".")[0]) else name


def adopt(module: str, path: str) -> dict[str, Any]:
    """Register a module that another process sent as part of the folder `path`, which need not exist here.

    Returns the `__builtins__` that the module must run with.
    """
    package, _, inner = module.partition(".")
    folder = _Folder.named(package, path)
    folder.held[inner.partition(".")[0]] = True
    return folder.builtins


def _real_path(folder: Path | None) -> str | None:
    return None if folder is None else os.path.realpath(folder)


def _remember_source(module: Any, folder: str | None) -> None:
    """`importlib.reload` gives a module a new spec, and its source is then read again."""
    sources, file = _sources.setdefault(folder, {}), getattr(module, "__file__", None)
    if isinstance(file, str) and file.endswith(".py") and sources.get(file, ())[:2] != (module, module.__spec__):
        sources[file] = module, module.__spec__, _digest(file)


def _digest(file: str) -> bytes | None:
    with suppress(OSError):
        return hashlib.sha256(Path(file).read_bytes()).digest()
    return None


def _is_dotted(name: str) -> bool:
    return all(re.fullmatch(r"[\w-]+", part) for part in name.split("."))


def _malformed(reference: str) -> str:
    module, colon, name = reference.strip().removesuffix("()").rpartition(":" if ":" in reference else ".")
    module = module.strip().removeprefix("./").removesuffix(".py").replace("/", ".")
    likely = colon and _is_dotted(module) and _is_dotted(name.strip())
    hint = f"; did you mean '{module}:{name.strip()}'?" if likely else ""
    return f"{excerpt(reference)} is not of the form module:name{hint}"


def _import(name: str, folder: Path | None) -> ModuleType:
    try:
        if folder is not None and (home := _Folder.at(folder)).holds(name.partition(".")[0], recheck=True):
            return home.load(name)
        return _load(name)
    except (Exception, SystemExit) as error:
        absent = _PACKAGE.sub("", error.name or "") if isinstance(error, ModuleNotFoundError) else None
        if absent and f"{name}.".startswith(f"{absent}."):
            raise BadModule(_not_found(absent, folder)) from None
        raise BadModule(f"importing {name!r} failed:\n{_user_traceback(error)}") from None


def _not_found(name: str, folder: Path | None) -> str:
    if folder is None:
        return f"there is no module {name!r} on Python's path"
    *packages, _ = name.split(".")
    nearby = (".".join([*packages, path.stem]) for path in sorted(folder.joinpath(*packages).glob("*.py")))
    return f"there is no module {name!r} beside the file or on Python's path{suggest(name, nearby)}"


def _user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        ours = (__file__, importlib.__file__, "<frozen importlib")
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(ours)]
        link = link.__cause__ or link.__context__
    lines = _PACKAGE.sub("", "".join(summary.format())).splitlines()
    return "\n".join(f"    {line}" for line in lines)


def _load(name: str) -> ModuleType:
    # Unlike import_module, __import__ tolerates two threads that enter a cycle of imports from opposite ends.
    builtins.__import__(name)
    return sys.modules.get(name) or importlib.import_module(name)


def _find_in(directory: str, name: str) -> machinery.ModuleSpec | None:
    """Find a module in one directory. A new finder is used, since a cached listing can miss a file just written."""
    return machinery.FileFinder(
        directory,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_FolderLoader, machinery.SOURCE_SUFFIXES),
    ).find_spec(name)


def _normal_origin(name: str) -> str | None:
    """The file that a plain `import name` would load from Python's own path."""
    try:
        return getattr(importlib.util.find_spec(name), "origin", None)
    except (ImportError, ValueError):
        return None


def _same_file(one: object, other: str | None) -> bool:
    if not isinstance(one, str) or other is None or os.path.basename(one) != os.path.basename(other):
        return False
    return os.path.realpath(one) == os.path.realpath(other)


class _Folder:
    """The synthetic package of one folder. `held` caches which top-level names are modules in the folder."""

    def __init__(self, path: str, package: str) -> None:
        self.path = path
        self.package = package
        self.builtins = {**vars(builtins), "__import__": self._import_statement}
        self.held: dict[str, bool] = {}

    @staticmethod
    def at(folder: Path) -> "_Folder":
        path = os.path.realpath(folder)
        return _Folder.named(_PREFIX + hashlib.sha256(os.fsencode(path)).hexdigest()[:16], path)

    @staticmethod
    def named(package: str, path: str) -> "_Folder":
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        if package not in sys.modules:
            spec = machinery.ModuleSpec(package, None, is_package=True)
            spec.submodule_search_locations = [path]
            sys.modules.setdefault(package, importlib.util.module_from_spec(spec))
        return _folders.get(package) or _folders.setdefault(package, _Folder(path, package))

    def holds(self, top: str, *, recheck: bool = False) -> bool:
        """Whether `import top` finds a module in this folder, by the rules that Python uses for a script's folder."""
        held = self.held.get(top)
        if held is None or (not held and (recheck or top not in sys.modules)):
            spec = None if top in sys.builtin_module_names or top == "__main__" else _find_in(self.path, top)
            # As in Python, a directory with no __init__.py loses to a regular module of the same name.
            held = spec is not None and (spec.has_location or not _normal_origin(top))
            self.held[top] = held
        return held

    def load(self, name: str) -> ModuleType:
        top, dot, rest = name.partition(".")
        module = _load(f"{self.package}.{top}")
        if top not in sys.modules and _same_file(vars(module).get("__file__"), _normal_origin(top)):
            # Register the plain name too, or the host program's own import would run the file a second time.
            sys.modules.setdefault(top, module)
        return _load(f"{module.__name__}.{rest}") if dot else module

    def _import_statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or not self.holds(top):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = self.load(name)
        if not fromlist:
            return self.load(top)
        return builtins.__import__(module.__name__, fromlist=fromlist) if hasattr(module, "__path__") else module


_folders: dict[str, _Folder] = {}
_sources: dict[str | None, dict[str, tuple[ModuleType, object, bytes | None]]] = {}
"""By folder and file: the module, its spec, and the digest of the source that it ran."""


class _Finder:
    """The `sys.meta_path` finder for submodules of the synthetic packages. It ignores every other module."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> machinery.ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package not in _folders or not path or (spec := _find_in(path[0], name)) is None:
            return None
        existing = _imported_as(spec.origin) if target is None else None
        is_top_package = spec.submodule_search_locations is not None and "." not in inner
        if existing is None and is_top_package and _same_file(spec.origin, _normal_origin(inner)):
            existing = inner  # The host program can import this package too, and must get the same submodules.
        return spec if existing is None else machinery.ModuleSpec(name, _ReuseLoader(existing))


def _imported_as(file: str | None) -> str | None:
    """The name under which the process has already imported a file."""
    for name, module in sys.modules.copy().items():
        # An ordinary attribute look-up would make a lazily loaded module load.
        if issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")
            if _same_file(namespace.get("__file__"), file):
                return name
    return None


class _FolderLoader(machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if folder := _folders.get(self.name.partition(".")[0]):
            vars(module)["__builtins__"] = folder.builtins
            _remember_source(module, folder.path)
        super().exec_module(module)


class _ReuseLoader(Loader):
    """Reuses the module that a file was already imported as, under another name, instead of running the file again."""

    def __init__(self, name: str) -> None:
        self._name = name

    def exec_module(self, module: ModuleType) -> None:
        try:
            existing = _load(self._name)
        except ModuleNotFoundError:  # The module was put in sys.modules by hand, and its package does not exist.
            if self._name not in sys.modules:
                raise
            existing = sys.modules[self._name]
        sys.modules[module.__name__] = existing
