"""The picklers for a call of `spawn`, for its results, and for the `multiprocessing` workers of its ranks.

Lambdas, closures and whatever `__main__` defines are pickled by value, and so is whatever comes from a module
that the ranks could not import as it is here. The rest is pickled by name.
"""

import functools
import linecache
import marshal
import mmap
import os
import pickle
import sys
import threading
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import IO, Any
from weakref import WeakKeyDictionary

import cloudpickle

from ..import_hooks import call_after_import
from . import classes, definitions, functions
from .cycles import IncompleteClasses
from .modules import needs_pickling_by_value

_CACHED_FUNCTION_TYPE = type(functools.cache(len))
_IMPORT_ATTRIBUTES = {"__builtins__", "__loader__", "__spec__"}
_registry_lock = threading.RLock()  # cloudpickle's set of modules to pickle by value is global.


def serialize_call(call: object, file: IO[bytes]) -> list[str]:
    """Pickles `call` into `file` for `load_call`, and returns the names of the modules that it needs."""
    pickler = _CallPickler(file)
    with _registry_lock:
        try:
            pickler.dump(call)
        finally:
            for module in pickler.registered_modules:
                cloudpickle.unregister_pickle_by_value(module)
    # Importing ml_dtypes registers dtype names such as "bfloat16", which refer to no module.
    return sorted(pickler.module_names | ({"ml_dtypes"} & sys.modules.keys()))


def load_call(descriptor: int) -> Any:
    """Unpickles the file of `serialize_call`. `descriptor` must stay open while workers can start."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as contents:
        call = pickle.loads(contents)
    path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
    classes.restore_subclass_hooks(definitions.list_received())
    call_after_import("multiprocessing.reduction", functools.partial(_extend_forking_pickler, path))
    return call


def serialize_result(result: object, file: IO[bytes]) -> None:
    """Pickles a rank's result or exception into `file`, for the caller of `spawn`."""
    _ResultPickler(file).dump(result)


def collect_cell_sources() -> dict[str, Any]:
    """Returns the `linecache` entries that have no file, such as notebook cells, for tracebacks."""
    entries = linecache.cache.copy().items()
    return {name: entry for name, entry in entries if len(entry) == 4 and entry[1] is None}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    is_for_ranks = False

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._namespaces: dict[int, functions.Namespace] = {}
        self._incomplete_classes = IncompleteClasses()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:  # cloudpickle would drop the file name.
            return marshal.loads, (marshal.dumps(value),)
        if kind is CellType:
            return functions.reduce_cell(value)
        if kind is WeakKeyDictionary:  # `functools.singledispatch` has one.
            return kind, (), None, None, iter(list(value.items()))
        if kind is functools.partialmethod:  # Its `__new__` requires the function.
            return object.__new__, (kind,), vars(value)
        if kind is FunctionType and self._is_by_value(value):
            return self._finish_definition(
                value, functions.reduce_function(value, self._get_namespace(value), self._incomplete_classes)
            )
        if kind is _CACHED_FUNCTION_TYPE and self._is_by_value(value):
            return self._finish_definition(
                value, (_cache_function, (value.__wrapped__, value.cache_parameters()))
            )
        if issubclass(kind, type):
            return self._reduce_class(value)
        return classes.reduce_typing_object(value, self._is_by_value) or super().reducer_override(value)

    def _reduce_class(self, cls: type) -> Any:
        if not self._is_by_value(cls):
            return super().reducer_override(cls)
        if reduction := classes.reduce_native_metaclass(cls):
            return reduction
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) == 2:  # A built-in type, such as NoneType.
            return reduction
        reduction = classes.extend_class_reduction(cls, reduction, defer_hook=self.is_for_ranks)
        return self._finish_definition(cls, self._incomplete_classes.track_class(cls, reduction))

    def _is_by_value(self, value: Any, name: str | None = None) -> bool:
        module_name = f"{value.__module__}."
        by_value = ("__main__", *cloudpickle.list_registry_pickle_by_value())
        return any(module_name.startswith(f"{root}.") for root in by_value) or not classes.is_importable(
            value, name
        )

    def _get_namespace(self, function: FunctionType) -> functions.Namespace:
        variables = function.__globals__
        is_main = self.is_for_ranks and variables is vars(sys.modules["__main__"])
        return self._namespaces.setdefault(id(variables), functions.Namespace(variables, is_main=is_main))

    def _finish_definition(self, definition: Any, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
        return reduction


class _CallPickler(_Pickler):
    is_for_ranks = True

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.module_names: set[str] = set()
        self.registered_modules: list[ModuleType] = []

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), ModuleType):
            self._classify_module(value.__name__)
            if value in self.registered_modules:  # Its loader, such as pytest's, belongs to this process.
                names = vars(value).keys() - _IMPORT_ATTRIBUTES
                return ModuleType, (value.__name__,), functions.collect_variables(vars(value), names)
        return super().reducer_override(value)

    def _is_by_value(self, value: Any, name: str | None = None) -> bool:
        self._classify_module(value.__module__)
        return super()._is_by_value(value, name)

    def _classify_module(self, name: str) -> None:
        if name in self.module_names or name not in sys.modules:
            return
        self.module_names.add(name)
        module = sys.modules[name]
        is_registered = name == "__main__" or name in cloudpickle.list_registry_pickle_by_value()
        if not is_registered and needs_pickling_by_value(name, module):
            cloudpickle.register_pickle_by_value(module)
            self.registered_modules.append(module)

    def _finish_definition(self, definition: Any, reduction: tuple[Any, ...]) -> tuple[Any, ...]:
        name = definition.__qualname__
        is_in_main = vars(sys.modules["__main__"]).get(name) is definition
        return definitions.add_key(definition, reduction, name if is_in_main else None)


class _ResultPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type) and (key := definitions.get_key(value)):
            return definitions.get_definition, (key,)
        return super().reducer_override(value)


def _cache_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _extend_forking_pickler(path: str, reduction: Any) -> None:
    """Has `multiprocessing` pickle received functions and classes by key, since no module exports them."""

    def reduce_by_key(pickler: object, value: Any) -> Any:
        key = definitions.get_key(value)
        return (_find_definition, (key, path)) if key else NotImplemented

    reduction.ForkingPickler.reducer_override = reduce_by_key


def _find_definition(key: definitions.Key, path: str) -> Any:
    """A worker that was not forked from the rank loads the call once, as it would import a main module."""
    if definitions.get_definition(key) is None:
        load_call(os.open(path, os.O_RDONLY))
    return definitions.get_definition(key)
