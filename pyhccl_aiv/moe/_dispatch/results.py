"""What a dispatch returns."""

from dataclasses import dataclass
from typing import Any, NoReturn

from .calls import Routing


class DispatchHandle:
    """The routing and received weights of one dispatch, for `combine` and for further dispatches.

    It is opaque, may be used any number of times, and is valid only with the dispatcher that returned it.
    """

    __slots__ = ("_routing", "_weights")

    def __init__(self, routing: Routing, weights: Any) -> None:
        self._routing, self._weights = routing, weights

    def __repr__(self) -> str:
        return f"<DispatchHandle: {self._routing.native.get_token_count()} tokens, {self._routing.layout}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DispatchHandle belongs to its rank's process, and cannot be pickled or copied")


@dataclass(slots=True, eq=False)
class DispatchResult:
    """The R rows that a rank received. All arrays have the kind and device of `x`.

    Attributes:
        tokens: The rows, [R, H], with the dtype of `x`.
        tokens_per_expert: The number of rows of each local expert, padding included: int64 of shape [L].
        weights: The routing weights, or None if none were given: [R] in the expert-major layout, and [R, K]
            in the flat layout, with 0 where the id is -1. `combine` reads this array.
        scales: The scales of the rows, [R] or [R, G], or None if none were given.
        expert_ids: In the flat layout, int64 of shape [R, K]: local expert ids, and -1 for an expert of
            another rank. None in the expert-major layout.
        handle: The argument for `combine`, or for another `dispatch` along the same routing.
    """

    tokens: Any
    tokens_per_expert: Any
    weights: Any
    scales: Any
    expert_ids: Any
    handle: DispatchHandle
