"""Pickles a function by value, with the globals that it uses.

cloudpickle's reducer evaluates deferred annotations, cannot pickle lazy imports, misses the globals of nested
class bodies, and drops the file name that tracebacks need.
"""

import dis
import marshal
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .cycles import IncompleteClasses

_GLOBAL_OPERATIONS = {
    "LOAD_GLOBAL",
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "LOAD_NAME",
    "LOAD_FROM_DICT_OR_GLOBALS",
}
_MODULE_ATTRIBUTES = ("__name__", "__package__", "__path__", "__file__")
_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__type_params__", "__dict__"),
)
_LAZY_IMPORT_TYPE: Any = getattr(types, "LazyImportType", None)  # Python 3.15 and later.


class Namespace:
    """Unpickles as the `__globals__` that the functions of one module share."""

    def __init__(self, variables: dict[str, Any], *, is_main: bool) -> None:
        self.variables, self._is_main = variables, is_main

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: self.variables[name] for name in _MODULE_ATTRIBUTES if name in self.variables}
        package = getattr(self.variables.get("__spec__"), "parent", "")
        return _create_namespace, (attributes, package, self._is_main)


def _create_namespace(attributes: dict[str, Any], package: str, is_main: bool) -> dict[str, Any]:
    # Relative imports read the spec's parent. `multiprocessing` does not run a `__main__` of this name again.
    spec = ModuleSpec(f"{package}.__main__".lstrip("."), None)
    variables = vars(sys.modules["__main__"]) if is_main else {}
    variables.update(attributes, __spec__=spec)
    return variables


def reduce_function(
    function: FunctionType, namespace: Namespace, incomplete: IncompleteClasses
) -> tuple[Any, ...]:
    """Returns a `__reduce__` value. Whatever can refer back to `function` is in the state."""
    codes = list(_walk_code(function.__code__))
    used_names = (
        instruction.argval
        for code in codes
        for instruction in dis.get_instructions(code)
        if instruction.opname in _GLOBAL_OPERATIONS
    )
    variables = collect_variables(function.__globals__, dict.fromkeys(used_names))
    cell_values = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The cell is empty.
            cell_values[index] = cell.cell_contents
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    attributes["__annotations__"] = read_annotations(function)
    attribute_names = {name for code in codes for name in code.co_names}
    submodules = list(_find_submodules([*variables.values(), *cell_values.values()], attribute_names))
    incomplete.defer_globals(function, variables)
    arguments = (marshal.dumps(function.__code__), namespace, function.__closure__)
    state = (attributes, variables, cell_values, submodules)
    return _create_function, arguments, state, None, None, _restore_function


def reduce_cell(cell: CellType) -> tuple[Any, ...]:
    """The pickler's memo keeps a cell shared among closures, and their state fills it."""
    return _create_cell, ()


def _create_cell() -> CellType:
    return CellType()


def _create_function(code: bytes, variables: dict[str, Any], cells: tuple[CellType, ...] | None) -> Any:
    variables.setdefault("__builtins__", __builtins__)
    return FunctionType(marshal.loads(code), variables, closure=cells)


def _restore_function(function: Any, state: tuple[Any, ...]) -> None:
    attributes, variables, cell_values, _ = state  # Unpickling the submodules has imported them.
    for name, value in attributes.items():
        setattr(function, name, value)
    function.__globals__.update(variables)
    for index, value in cell_values.items():
        function.__closure__[index].cell_contents = value


def read_annotations(owner: Any) -> dict[str, Any]:
    """Returns the annotations of a function or class, as strings if they cannot be evaluated."""
    if sys.version_info < (3, 14):
        annotations = (
            vars(owner).get("__annotations__", {}) if isinstance(owner, type) else owner.__annotations__
        )
        return dict(annotations)
    import annotationlib

    for annotation_format in (annotationlib.Format.VALUE, annotationlib.Format.STRING):
        with suppress(Exception):
            return annotationlib.get_annotations(owner, format=annotation_format)
    return {}


def collect_variables(variables: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Returns those of `names` that `variables` defines, with lazy imports resolved."""
    return {name: _resolve_lazy_import(name, variables[name]) for name in names if name in variables}


def _resolve_lazy_import(name: str, value: Any) -> Any:
    if type(value) is not _LAZY_IMPORT_TYPE:
        return value
    try:
        return value.resolve()
    except Exception:  # It stays lazy, so that it fails only on a rank that uses it.
        return _UnresolvedImport(name, repr(value).split("'")[1])


class _UnresolvedImport:
    def __init__(self, name: str, target: str) -> None:
        parent, _, leaf = target.rpartition(".")
        is_from_import = parent and name != target.partition(".")[0]
        self._statement = f"lazy from {parent} import {leaf}" if is_from_import else f"lazy import {target}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _create_lazy_import, (self._statement,)


def _create_lazy_import(statement: str) -> Any:
    variables: dict[str, Any] = {"__name__": "__main__"}
    exec(statement, variables)
    return next(value for value in variables.values() if type(value) is _LAZY_IMPORT_TYPE)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _find_submodules(values: Iterable[Any], attribute_names: set[str]) -> Iterator[ModuleType]:
    """Yields `a.b` for a function that uses `a.b.c`, as importing the package `a` may not import it."""
    lazy_modules = list(getattr(sys, "lazy_modules", ()))
    for package in values:
        if not issubclass(type(package), ModuleType):
            continue
        for attribute in attribute_names if "__path__" in vars(package) else ():
            name = f"{package.__name__}.{attribute}"
            if any(f"{lazy_name}.".startswith(f"{name}.") for lazy_name in lazy_modules):
                with suppress(Exception):
                    getattr(package, attribute)
            if submodule := sys.modules.get(name):
                yield submodule
                yield from _find_submodules([submodule], attribute_names)
