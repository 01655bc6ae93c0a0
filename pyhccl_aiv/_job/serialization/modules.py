"""Decides which modules are pickled by value: those that a rank could not import as they are here."""

import functools
import os
import site
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

_spawning_modules: set[str] = set()  # Importing one of these calls `spawn`.


def needs_pickling_by_value(name: str, module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    if not file or not file.endswith(".py") or file.startswith(_list_library_directories()):
        return False
    if "@pytest_ar" in vars(module):  # A plain import would lose pytest's rewritten assertions.
        return True
    if getattr(module.__spec__, "_initializing", False):
        _spawning_modules.add(name)
    if name in _spawning_modules:
        return True
    spec = _find_uncached_spec(name)
    return spec is None or os.path.realpath(spec.origin or "") != os.path.realpath(file)


@functools.cache
def _list_library_directories() -> tuple[str, ...]:
    package = str(Path(__file__).parents[2])
    directories = [package, sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    directories += [
        directory for directory in sys.path if str(directory).endswith(("site-packages", "dist-packages"))
    ]
    return tuple(os.path.join(directory, "") for directory in directories)


def _find_uncached_spec(name: str) -> ModuleSpec | None:
    """Returns what `import name` would find if `sys.modules` were empty."""
    parent, path = name.rpartition(".")[0], None
    if parent:
        package = _find_uncached_spec(parent) if parent in sys.modules else None
        if package is None or package.submodule_search_locations is None:
            return None
        path = list(package.submodule_search_locations)
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)
