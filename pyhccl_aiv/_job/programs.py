"""Runs a script or module as `python` does.

runpy restores `__main__` when the body ends, while threads and exit handlers still pickle through it.
"""

import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


def run_script(path: str, args: tuple[str, ...]) -> None:
    """`path` may also be compiled, or a directory or zip file with a `__main__.py`."""
    sys.argv[:] = [path, *args]
    path = os.path.abspath(path)
    if importer := pkgutil.get_importer(path):
        sys.path.insert(0, path)
        return _run_spec(importer.find_spec("__main__"), f"__main__ in {path}")
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as file:
        code = pkgutil.read_code(file)
        file.seek(0)
        code = code or compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = path
    exec(code, vars(main))


def run_module(name: str, args: tuple[str, ...]) -> None:
    sys.argv[:] = [name, *args]
    sys.path.insert(0, os.getcwd())
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        name += ".__main__"
        spec = importlib.util.find_spec(name)
    if spec and spec.origin:
        sys.argv[0] = spec.origin
    _run_spec(spec, name)


def _run_spec(spec: ModuleSpec | None, name: str) -> None:
    get_code = getattr(spec and spec.loader, "get_code", None)
    if spec is None or get_code is None or (code := get_code(spec.name)) is None:
        raise ImportError(f"No module named {name}")
    main = sys.modules["__main__"] = importlib.util.module_from_spec(spec)
    main.__name__ = "__main__"
    exec(code, vars(main))
