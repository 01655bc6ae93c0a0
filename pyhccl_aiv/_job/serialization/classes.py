"""Completes cloudpickle's pickling of classes by value, and pickles the objects of `typing` by value."""

import builtins
import enum
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .functions import read_annotations

_DEFERRED_HOOK = "_deferred_init_subclass"
_SENTINEL_TYPE: Any = getattr(builtins, "sentinel", None)  # Python 3.15 and later.


def is_importable(value: Any, name: str | None = None) -> bool:
    """Returns whether `value`'s module has it under `name`, by default its qualified name."""
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for attribute in (name or value.__qualname__).split("."):
        found = getattr(found, attribute, None)
    return found is value


def reduce_native_metaclass(metaclass: type) -> tuple[Any, ...] | None:
    """Pickles a metaclass that no module exports, such as pybind11's, as the type of an importable class.

    Returns None for any other class. A copy by value would conflict with the metaclass of the real bases.
    """
    is_native = any(isinstance(member, types.WrapperDescriptorType) for member in vars(metaclass).values())
    if not (issubclass(metaclass, type) and is_native) or is_importable(metaclass):
        return None
    for candidate in _walk_subclasses(object):
        if type(candidate) is metaclass and candidate.__module__ != "__main__" and is_importable(candidate):
            return type, (candidate,)
    return None


def _walk_subclasses(root: type) -> Iterator[type]:
    """Yields base classes before their subclasses, which may be a script's own."""
    pending, visited = [root], set()
    subclass: type
    for base in pending:
        for subclass in type.__subclasses__(base):
            if id(subclass) not in visited:
                visited.add(id(subclass))
                pending.append(subclass)
                yield subclass


def extend_class_reduction(cls: type, reduction: tuple[Any, ...], *, defer_hook: bool) -> tuple[Any, ...]:
    """Adds the annotations, slots and enum members' attributes to cloudpickle's `reduction` of `cls`.

    With `defer_hook`, `__init_subclass__` is inactive until `restore_subclass_hooks`. It has already run in
    this process, with class keywords and a class body that a subclass no longer has when it is unpickled.
    """
    create, arguments, state, _, _, restore = reduction
    attributes = state[0]
    attributes.pop("__annotations_cache__", None)
    for name, *_ in attributes.get("_fields_", ()) if _is_ctypes_class(cls) else ():
        attributes.pop(name, None)  # Assigning `_fields_` creates these descriptors.
    if annotations := read_annotations(cls):
        attributes["__annotations__"] = annotations
    if defer_hook and "__init_subclass__" in attributes:
        attributes[_DEFERRED_HOOK] = attributes.pop("__init_subclass__")
    member_fields = {}
    if "__slots__" in vars(cls) and "__dict__" not in vars(cls) and not issubclass(cls, tuple | enum.Enum):
        # cloudpickle sets them after it creates the class, which would give instances a `__dict__`.
        metaclass, name, bases, namespace, *rest = arguments
        arguments = (metaclass, name, bases, namespace | {"__slots__": vars(cls)["__slots__"]}, *rest)
    if isinstance(cls, enum.EnumType) and cls.__members__:
        members: dict[str, Any] = dict(cls.__members__)
        values: dict[str, Any] = {}
        for name, member in members.items():
            attributes.pop(name, None)
            values[name] = member.value, getattr(member, "__getnewargs__", tuple)()
            member_fields[name] = {key: value for key, value in vars(member).items() if key != "__objclass__"}
        mixin = getattr(cls, "_member_type_", object)
        create, arguments = _create_enum, (type(cls), cls.__qualname__, cls.__bases__, mixin, values)
    return create, arguments, (restore, state, member_fields), None, None, _restore_class


def _is_ctypes_class(cls: type) -> bool:
    return any(base.__module__ == "_ctypes" for base in cls.__mro__)


def _create_enum(metaclass: Any, qualname: str, bases: tuple[type, ...], mixin: Any, values: Any) -> Any:
    """Creates the members without the class's `__new__` and `__init__`, whose arguments are not known."""

    def create_member(cls: type, value: Any, mixin_arguments: tuple[Any, ...]) -> Any:
        member = mixin.__new__(cls, *mixin_arguments)
        member._value_ = value
        return member

    name = qualname.rpartition(".")[2]
    namespace = metaclass.__prepare__(name, bases)
    namespace.update(
        {"__qualname__": qualname, "__new__": create_member, "__init__": lambda *_: None, **values}
    )
    return metaclass(name, bases, namespace)


def _restore_class(cls: Any, extended_state: tuple[Any, ...]) -> None:
    restore, state, member_fields = extended_state
    for name, fields in member_fields.items():
        vars(cls[name]).update(fields)
    restore(cls, state)


def restore_subclass_hooks(definitions: Iterable[Any]) -> None:
    for cls in definitions:
        if isinstance(cls, type) and (hook := vars(cls).get(_DEFERRED_HOOK)):
            type.__setattr__(cls, "__init_subclass__", hook)
            type.__delattr__(cls, _DEFERRED_HOOK)


def reduce_typing_object(value: Any, is_by_value: Callable[[Any, str], bool]) -> tuple[Any, ...] | None:
    """Returns a `__reduce__` value for an object that `pickle` can only look up by name, or else None."""
    kind = type(value)
    if kind is typing.ForwardRef:  # It holds the globals and cells of its scope.
        return kind, (value.__forward_arg__,)
    by_name = (typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.TypeAliasType, typing.NewType)
    if kind not in (*by_name, _SENTINEL_TYPE) or not is_by_value(value, value.__name__):
        return None
    if kind is typing.NewType:
        return kind, (value.__name__, value.__supertype__), vars(value)
    if kind is typing.TypeAliasType:
        return _reduce_type_alias(value)
    if kind is typing.TypeVar:
        options = {
            name: _evaluate(value, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")
        }
        if getattr(value, "has_default", bool)():
            options["default"] = _evaluate(value, "__default__", Any)
        return _call, (kind, (value.__name__, *_evaluate(value, "__constraints__", ())), options)
    return kind, (value.__name__,)


def _reduce_type_alias(alias: Any) -> tuple[Any, ...]:
    """The value is in the state, and a `type` statement reads it lazily, as an alias can be recursive."""
    scope = {"__name__": alias.__module__}
    parameters = [
        {typing.TypeVarTuple: "*", typing.ParamSpec: "**"}.get(type(parameter), "") + parameter.__name__
        for parameter in alias.__type_params__
    ]
    name = f"{alias.__name__}[{', '.join(parameters)}]" if parameters else alias.__name__
    state = (scope, _evaluate(alias, "__value__", Any))
    return _create_type_alias, (name, scope), state, None, None, _set_alias_value


def _create_type_alias(name: str, scope: dict[str, Any]) -> Any:
    exec(f"type {name} = __value__", scope)
    return scope[name.partition("[")[0]]


def _set_alias_value(alias: Any, state: tuple[dict[str, Any], Any]) -> None:
    scope, value = state
    scope["__value__"] = value


def _evaluate(owner: Any, attribute: str, default: Any) -> Any:
    """Reads a lazily evaluated attribute, which may use a name that only a type checker imports."""
    try:
        return getattr(owner, attribute)
    except (NameError, ImportError):
        return default


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
