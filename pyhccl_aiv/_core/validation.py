"""Validation of integer arguments, with errors that name the parameter and its value."""

import operator
from typing import Any

MAX_INT32 = 2**31 - 1
MAX_UINT32 = 2**32 - 1
MAX_INT64 = 2**63 - 1
MAX_UINT64 = 2**64 - 1


def validate_integer(
    name: str, value: Any, minimum: int = 0, maximum: int = MAX_UINT64, *, allow_bool: bool = False
) -> int:
    """Returns `value`, which may be any object with `__index__`, as an int in `minimum..maximum`.

    A bool of Python, NumPy or PyTorch is accepted only with `allow_bool`: as a count or a rank it is
    nearly always a misplaced argument.
    """
    if type(value) is int:
        number = value
    else:
        is_bool = isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool")
        try:
            if is_bool and not allow_bool:
                raise TypeError
            number = int(value) if is_bool else operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not minimum <= number <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum}, not {number}")
    return number


def validate_integers(name: str, values: Any, minimum: int = 0, maximum: int = MAX_UINT64) -> list[int]:
    """Applies `validate_integer` to each element of a sequence or array."""
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise TypeError(f"{name} must be a sequence of integers, not {values!r}")
    return [
        validate_integer(f"{name}[{index}]", value, minimum, maximum) for index, value in enumerate(values)
    ]
