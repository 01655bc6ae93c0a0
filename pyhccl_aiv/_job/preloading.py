"""Imports slow libraries once, before the ranks are forked, instead of once in every rank."""

import ast
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

_FORK_SAFE_PACKAGES = {"numpy", "ml_dtypes", "torch", "pytest", "_pytest", "pyhccl_aiv"}


def preload_modules(modules: Iterable[str]) -> None:
    for name in modules:
        if _get_top_package(name) in _FORK_SAFE_PACKAGES:
            with suppress(Exception):  # The ranks will raise the same error, where the user can see it.
                importlib.import_module(name)


def find_leading_imports(script: str) -> Iterator[str]:
    """Yields the libraries that a script imports before anything that might configure them."""
    with suppress(OSError, SyntaxError, ValueError), open(script, "rb") as file:
        for statement in ast.parse(file.read()).body:
            if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
                continue
            if getattr(statement, "is_lazy", False):  # The script may configure it, or never use it.
                continue
            if isinstance(statement, ast.Import):
                names = [alias.name for alias in statement.names]
            elif isinstance(statement, ast.ImportFrom) and statement.module:
                names = [statement.module]
            else:
                return
            for name in names:
                if _get_top_package(name) not in _FORK_SAFE_PACKAGES | sys.stdlib_module_names:
                    return
                yield name


def reseed_generators() -> None:
    """Forked ranks would otherwise all draw the same random numbers."""
    for generator in ("numpy.random", "torch.random"):
        if generator in sys.modules:
            sys.modules[generator].seed()


def _get_top_package(name: str) -> str:
    return name.partition(".")[0]
