"""Imports, on a worker, the modules that the driver sent. They keep their paths, so files beside them are found."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from ....topology.load.imports import adopt
from ..sources import Source


class Importer(Loader):
    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}

    def add(self, sources: Iterable[Source]) -> None:
        for source in sources:
            self._sources[source.name] = source
            if source.folder:
                adopt(source.name, source.folder)
        # This finder goes first, or a file of the same name on this machine would win.
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (source := self._sources.get(name)) is None:
            return None
        spec = ModuleSpec(name, self, origin=source.file)
        spec.has_location = source.file is not None
        spec.submodule_search_locations = None if source.locations is None else list(source.locations)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self._sources[module.__name__]
        if source.alias_of:
            sys.modules[source.name] = importlib.import_module(source.alias_of)
            return
        if source.folder:
            vars(module)["__builtins__"] = adopt(source.name, source.folder)
        exec(compile(source.text, source.file or source.name, "exec", dont_inherit=True), vars(module))

    def get_source(self, name: str) -> str:
        """Tracebacks ask for this where the file is missing."""
        return importlib.util.decode_source(self._sources[name].text)
