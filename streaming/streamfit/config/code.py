"""The user's functions, in a form that reaches other processes and hosts."""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import inspect
import io
import pickle
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

from streamfit.config.validation import nearest
from streamfit.protocol.errors import ConfigError, ModelError

Function = Callable[..., Any]


class Code(Protocol):
    """A user's function, in a form that can be pickled and loaded in another process."""

    def load(self, scratch: Path) -> Function:
        """Imports the function, writing under `scratch` any files that this host lacks."""


@dataclass(frozen=True)
class Sources:
    """A module and the neighbours that it imports."""

    folder: Path | None = None
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def around(cls, file: Path, folder: Path) -> Sources:
        files: dict[str, bytes] = {}
        pending = [file]
        while pending:
            path = pending.pop()
            if (name := str(path.relative_to(folder))) not in files:
                files[name] = path.read_bytes()
                for module in _imports(files[name]):
                    pending += [each for each in [folder / f"{module}.py"] if each.is_file()]
                    if (folder / module / "__init__.py").is_file():
                        pending += (folder / module).rglob("*.py")
        return cls(folder, files)

    def install(self, scratch: Path) -> Path | None:
        """Prefers the original folder while it is unchanged, as the code may read data that lies there."""
        folder = self.folder
        if folder is None:
            return None
        if not all(_holds(folder / name, text) for name, text in self.files.items()):
            folder = scratch / "code"
            for name, text in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        return folder


@dataclass(frozen=True)
class InFile:
    """A function named as "file.py:function"."""

    sources: Sources
    file: str
    function: str

    def load(self, scratch: Path) -> Function:
        path = Path(self.sources.install(scratch) or "") / self.file
        # Two jobs in one process may each have a model.py.
        name = f"{path.stem}_{hashlib.sha256(self.sources.files[self.file]).hexdigest()[:8]}"
        if name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, path)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return _function(sys.modules[name], self.function, self.file)


@dataclass(frozen=True)
class InModule:
    """A function named as "module:function"."""

    sources: Sources
    module: str
    function: str

    def load(self, scratch: Path) -> Function:
        self.sources.install(scratch)
        return _function(importlib.import_module(self.module), self.function, self.module)


@dataclass(frozen=True)
class Pickled:
    """A function that was given as an object."""

    sources: Sources
    data: bytes

    def load(self, scratch: Path) -> Function:
        self.sources.install(scratch)
        return pickle.loads(self.data)


def locate(reference: str, folder: Path, key: str) -> Code:
    """Finds "file.py:function" or "module:function" without running it."""
    try:
        return _locate(reference, folder, key)
    except (OSError, ValueError, RuntimeError) as error:  # unreadable, or no possible path
        raise ConfigError(f"{key}: {reference!r} cannot be read: {error}") from None


def _locate(reference: str, folder: Path, key: str) -> Code:
    place, _, function = (part.strip() for part in reference.rpartition(":"))
    if not place or not function.isidentifier():
        raise ConfigError(f'{key}: {reference!r} must name a file or module, then a function: "model.py:build".')
    if place.endswith(".py"):
        file = (folder / Path(place).expanduser()).resolve()
        if not file.is_file():
            hint = nearest(file.name, (each.name for each in file.parent.glob("*.py")))
            raise ConfigError(f"{key}: there is no file {file}.{hint}")
        return InFile(Sources.around(file, file.parent), file.name, function)
    path = folder.joinpath(*place.split("."))
    for file in (path.with_name(f"{path.name}.py"), path / "__init__.py"):
        if file.is_file():
            return InModule(Sources.around(file, folder), place, function)
    top = place.partition(".")[0]
    if not top.isidentifier() or importlib.util.find_spec(top) is None:
        raise ConfigError(f"{key}: no module {place!r} is installed or lies in {folder}.")
    return InModule(Sources(), place, function)


def pickle_for_nodes(value: Any, name: str) -> bytes:
    """A node is outside Spark's tasks, so a broadcast variable goes with its value."""
    from pyspark import Broadcast, cloudpickle

    class _Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, Broadcast):
                return SimpleNamespace, (), {"value": each.value}
            return super().reducer_override(each)

    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise ConfigError(
            f"`{name}` cannot be sent to the executors: {error}. It must not refer to Spark or to a live model."
        ) from error
    return file.getvalue()


def capture(function: Function, name: str) -> Code:
    """Ships a callable, with its source files unless they are installed."""
    if not callable(function) or hasattr(function, "compile"):
        raise ConfigError(f"`{name}` must be a function, not a {type(function).__name__}.")
    data = pickle_for_nodes(function, name)
    module = inspect.getmodule(getattr(function, "func", function))
    file = Path(getattr(module, "__file__", None) or "").absolute()
    installed = any(file.is_relative_to(sysconfig.get_path(kind)) for kind in ("purelib", "platlib", "stdlib"))
    installed |= getattr(module, "__name__", "").startswith("streamfit.")
    if module is None or file.suffix != ".py" or not file.is_file() or installed:
        return Pickled(Sources(), data)
    depth = module.__name__.count(".") + (file.name == "__init__.py")
    return Pickled(Sources.around(file, file.parents[depth]), data)


def load_in_driver(code: Code) -> Function:
    """For a transform. Its module is pickled by value, so that its UDFs run on executors that lack the file."""
    from pyspark import cloudpickle

    try:
        function = code.load(Path(tempfile.gettempdir()))
    except ConfigError:
        raise
    except Exception as error:
        raise ModelError(f"Importing `transform` failed: {''.join(traceback.format_exception(error))}") from None
    sources: Sources = getattr(code, "sources", Sources())
    shipped = {str(Path(sources.folder or "") / name) for name in sources.files}
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") in shipped and module.__name__ in sys.modules:
            cloudpickle.register_pickle_by_value(module)
    return function


def _function(module: Any, name: str, place: str) -> Function:
    if not callable(function := getattr(module, name, None)):
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        raise ConfigError(f"{place} has no function `{name}`.{nearest(name, functions)}")
    return function


def _holds(path: Path, text: bytes) -> bool:
    try:
        return path.read_bytes() == text
    except OSError:
        return False


def _imports(source: bytes) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # importing it reports this, with the line
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return {name.partition(".")[0] for name in names}
