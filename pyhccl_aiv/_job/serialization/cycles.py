"""Orders a pickle so that a class is complete before the global instances that its methods use.

A class is created empty and gets its methods last. An instance that is unpickled in between would be restored
without its `__setstate__`, and stored in a set or dict without its `__hash__`.
"""

from collections.abc import Callable
from itertools import chain
from types import FunctionType
from typing import Any

type Reduction = tuple[Any, ...]


class IncompleteClasses:
    """The classes that a pickler has started and not finished, and the globals deferred for each."""

    def __init__(self) -> None:
        self._entries: list[tuple[type, list[tuple[FunctionType, str, Any]]]] = []  # Outermost first.

    def track_class(self, cls: type, reduction: Reduction) -> Reduction:
        """Extends the `__reduce__` value of `cls`, so that the deferred globals follow its state."""
        create, arguments, state, _, _, restore = reduction

        def begin_state() -> Reduction:  # It may never run, if pickling the bases has completed `cls`.
            self._entries.append((cls, []))
            return restore, (cls, state)

        def end_state() -> Reduction:
            return list, (self._entries.pop()[1],)

        return create, arguments, (_Step(begin_state), _Step(end_state)), None, None, _restore_globals

    def defer_globals(self, function: FunctionType, variables: dict[str, Any]) -> None:
        """Removes from `variables` the instances of incomplete classes, and the containers that hold one."""
        if not self._entries or function.__name__ == "__new__":  # Unpickling an instance calls `__new__`.
            return
        for name, value in list(variables.items()):
            bases = {id(base) for kind in _collect_types(value) for base in kind.__mro__}
            for cls, deferred in self._entries:
                if id(cls) in bases:
                    deferred.append((function, name, variables.pop(name)))
                    break


class _Step:
    """Computes its `__reduce__` value when the pickler reaches it."""

    def __init__(self, reduce: Callable[[], Reduction]) -> None:
        self._reduce = reduce

    def __reduce__(self) -> Reduction:
        return self._reduce()


def _collect_types(value: Any) -> set[type]:
    kind = type(value)
    if issubclass(kind, dict):
        return {kind, *map(type, chain(dict.keys(value), dict.values(value)))}
    return {kind, *map(type, value)} if kind in (list, tuple, set, frozenset) else {kind}


def _restore_globals(cls: type, steps: tuple[Any, list[tuple[FunctionType, str, Any]]]) -> None:
    for function, name, value in steps[1]:
        function.__globals__[name] = value
