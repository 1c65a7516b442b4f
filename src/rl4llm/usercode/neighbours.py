"""What a user's file imports from beside it.

Python keeps one module for each name, so two files that each have their own `utils.py` would share the first.
Here each folder's modules live under a private package, which their import statements are turned to.
"""

import ast
import builtins
import hashlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

_PREFIX = "_rl4llm_user_"


@dataclass(frozen=True)
class Place:
    """A file, and the folder in which its top-level imports are looked for: its own, or its package's."""

    path: Path
    root: Path

    @classmethod
    def of(cls, path: Path) -> "Place":
        """A package is told by `__init__.py` or, where that is missing, by what the file imports."""
        path = path.resolve()
        names, level = _imports(path)
        depth = min(level, len(path.parents) - 1)
        for height, folder in enumerate(path.parents[:-1], 1):
            inside = (name for name in names if name.partition(".")[0] == folder.name)
            named = any(module_file(name, folder.parent) for name in inside)
            if named and not module_file(folder.name, path.parent) and not _origin(folder.name):
                depth = max(depth, height)
                break
        while depth < len(path.parents) - 1 and (path.parents[depth] / "__init__.py").is_file():
            depth += 1
        return cls(path, path.parents[depth])

    @property
    def package(self) -> tuple[str, ...]:
        return self.path.parent.relative_to(self.root).parts

    def sources(self) -> list[Path]:
        """The file, the modules and packages around it that it imports, and those that they import."""
        found = {self.path: None}
        waiting = [self.path, *(sorted((self.root / self.package[0]).rglob("*.py")) if self.package else ())]
        seen = set()
        while waiting:
            if (path := waiting.pop()) in seen:
                continue
            seen.add(path)
            found[path] = None
            for name in sorted({each.partition(".")[0] for each in _imports(path)[0]} - {"rl4llm"}):
                for folder in (self.root, self.path.parent):
                    waiting += folder.glob(f"{name}.py")
                    if module_file(name, folder) or not _origin(name):
                        waiting += sorted(folder.glob(f"{name}/**/*.py"))
        return list(found)


def module_file(name: str, folder: Path) -> Path | None:
    """The source of the module with this dotted name, if it is under `folder`."""
    stem = folder.joinpath(*name.split("."))
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if os.path.isfile(path)), None)


def _imports(path: Path) -> tuple[set[str], int]:
    """The dotted names that a file may import, and the most dots in a relative import."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return set(), 0  # Loading the file will say what is wrong with it.
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    for node in (node for node in froms if node.module and not node.level):
        names |= {str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names, max((node.level for node in froms), default=0)


def _origin(name: str) -> Path | None:
    """Where Python itself finds a top-level module. None also for a bare folder of that name."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


class Neighbours:
    """One file's private package. Making it again forgets the last, so that edits are read."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.name = _PREFIX + hashlib.sha256(os.fsencode(place.path.parent)).hexdigest()[:12]
        self.folders = list(dict.fromkeys(map(str, (place.root, place.path.parent))))
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._on_path = any(Path(entry).resolve() == place.root for entry in sys.path)
        self._private = {"rl4llm": False}
        if place.package:
            # A package that is installed from this very folder must not be run a second time.
            top = place.package[0]
            self._private.setdefault(top, _origin(top) != place.root / top / "__init__.py")
        elif _origin(place.path.stem) not in (None, place.path):
            self._private[place.path.stem] = False
        for name in [name for name in sys.modules if name.partition(".")[0] == self.name]:
            del sys.modules[name]
        home = sys.modules[self.name] = importlib.util.module_from_spec(ModuleSpec(self.name, None))
        vars(home).update(__path__=self.folders, __builtins__=self.builtins)
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)
        importlib.invalidate_caches()

    def new_module(self) -> types.ModuleType:
        """An empty module for the file, with a name that its package's own copy does not have."""
        package = self.place.package
        module = types.ModuleType(f"{self.name}.<{self.place.path.stem.replace('.', '_')}>")
        if package:
            module.__package__ = ".".join((self.name, *package) if self._private[package[0]] else package)
        vars(module)["__builtins__"] = self.builtins
        # Dataclasses and inspect look a class's module up here.
        sys.modules[module.__name__] = module
        return module

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Lets `importlib` and pickles find the neighbours too, and then leaves no trace of them."""
        path, modules = list(sys.path), set(sys.modules)
        sys.path.extend(self.folders[: not self._on_path])
        try:
            yield
        finally:
            added = [str(entry) for entry in sys.path if entry not in path and self._is_near(entry)]
            self.folders += [entry for entry in added if entry not in self.folders]
            sys.path[:] = [entry for entry in sys.path if str(entry) not in added]
            new = set(sys.modules) - modules
            theirs = {name for name in new if "." not in name and _is_from(sys.modules[name], added)}
            for name in [name for name in new if name.partition(".")[0] in theirs]:
                del sys.modules[name]

    def _is_near(self, entry: str) -> bool:
        folder = Path(entry).resolve()
        return folder.is_relative_to(self.place.root) and "site-packages" not in folder.parts

    def _is_private(self, name: str) -> bool:
        """As for a script, a module in the root comes before any other, and a bare folder after all."""
        if name not in self._private:
            own, usual = module_file(name, self.place.root), _origin(name)
            if own:
                self._private[name] = not (self._on_path and usual == own.resolve())
            elif usual is not None:
                self._private[name] = False
            elif PathFinder.find_spec(name, self.folders):
                self._private[name] = not (self._on_path and (self.place.root / name).is_dir())
        return self._private.get(name, False)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> types.ModuleType:
        top = name.partition(".")[0]
        # Only compiled code passes a list, and it then looks the module up under its plain name.
        if level or isinstance(fromlist, list) or not self._is_private(top):
            return builtins.__import__(name, globals, locals, fromlist, level)
        found = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
        return found if fromlist else sys.modules[f"{self.name}.{top}"]


def _is_from(module: object, folders: Sequence[str]) -> bool:
    spec = getattr(module, "__dict__", {}).get("__spec__")
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(
        Path(place).parent == Path(folder).absolute() for place in places if place for folder in folders
    )


class _Loader(SourceFileLoader):
    """Gives a neighbour the same import statement, and neither reads nor leaves bytecode."""

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__builtins__"] = vars(sys.modules[self.name.partition(".")[0]])["__builtins__"]
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def without_private_names(text: str) -> str:
    """A message with the modules named as the user knows them."""
    return re.sub(rf"{_PREFIX}[0-9a-f]{{12}}\.?", "", text)
