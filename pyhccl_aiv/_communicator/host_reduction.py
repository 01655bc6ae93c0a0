"""Reductions of the dtypes that the native library does not support, and averages of integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import Kind, get_kind

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}

# A power of two above the largest rank count, so that a sum of values divided by it cannot overflow.
_OVERFLOW_SCALE = 1024

# x86's 80-bit long double occupies 16 bytes.
_X87_MANTISSA_BITS = 63
_X87_VALUE_BYTES = 10


@np.errstate(all="ignore")  # Overflow gives an infinity or wraps, as in a kernel.
def reduce_arrays(
    out: NDArray[Any], sources: list[NDArray[Any]], op: str, steps: list[tuple[int, int]]
) -> None:
    """Reduces the 1-D `sources` into `out`, which may be one of them.

    Step (i, j) reduces source j into source i. An average ignores `steps` and adds in rank order.
    """
    if not steps:
        out[...] = sources[0]
    elif op != "avg":
        for target, source in steps[:-1]:
            sources[target] = _UFUNCS[op](sources[target], sources[source])
        _UFUNCS[op](sources[0], sources[steps[-1][1]], out=out)
    elif get_kind(out.dtype) == Kind.INTEGER:
        out[...] = _average_integers(sources)
    elif out.dtype.kind == "c":
        out.view(out.real.dtype)[...] = _average_reals([source.view(out.real.dtype) for source in sources])
    else:
        out[...] = _average_reals(sources)
    if (
        out.dtype.type in (np.longdouble, np.clongdouble)
        and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS
    ):
        # Arithmetic leaves the padding undefined, and every rank must get the same bytes.
        out.view(np.uint8).reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_VALUE_BYTES:] = 0


def _average_integers(sources: list[NDArray[Any]]) -> Any:
    """Returns the exact mean, rounded down. Dividing first cannot overflow."""
    wide_type = np.uint64 if sources[0].dtype == np.uint64 else np.int64
    count = wide_type(len(sources))
    parts = [np.divmod(source.astype(wide_type), count) for source in sources]
    return sum(quotient for quotient, _ in parts) + sum(remainder for _, remainder in parts) // count


def _average_reals(sources: list[NDArray[Any]]) -> NDArray[Any]:
    """Returns the mean of long doubles, or of types of at most 8 bits, which are added in float32."""
    wide_type = np.float32 if sources[0].itemsize == 1 else np.longdouble
    mean: NDArray[Any] = sources[0].astype(wide_type)
    for source in sources[1:]:
        mean += source.astype(wide_type, copy=False)
    mean /= len(sources)
    if not (is_finite := np.isfinite(mean)).all():
        scaled = [source[~is_finite].astype(wide_type) / _OVERFLOW_SCALE for source in sources]
        mean[~is_finite] = sum(scaled) / len(sources) * _OVERFLOW_SCALE
    return mean
