"""How tokens and experts are distributed over the ranks."""

from dataclasses import dataclass, fields

from ..._core.validation import MAX_UINT32, validate_integer
from .._indexing import ceil_divide

DEFAULT_CUBE_CORES = 24  # An Ascend 910B.


@dataclass(frozen=True)
class TaskSplitValue:
    """The topology of one expert-parallel group.

    Attributes:
        tp: Tensor-parallel size. It only divides `seq_size`.
        ep: Ranks in the group.
        seq_size: Tokens before the division by `tp`.
        all_expert_num: Experts over all ranks, a multiple of `ep`.
        top_k: Experts that each token selects.
    """

    tp: int = 4
    ep: int = 4
    seq_size: int = 8192
    all_expert_num: int = 32
    top_k: int = 8

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(
                self, field.name, validate_integer(field.name, getattr(self, field.name), 1, MAX_UINT32)
            )
        if self.all_expert_num % self.ep:
            raise ValueError(
                f"all_expert_num ({self.all_expert_num}) must be a multiple of ep ({self.ep}), "
                "because every rank holds the same number of experts"
            )
        if self.top_k > self.all_expert_num:
            raise ValueError(
                f"top_k ({self.top_k}) must not exceed all_expert_num ({self.all_expert_num}), "
                "because a token selects each expert at most once"
            )

    @property
    def single_rank_expert_num(self) -> int:
        """Experts on each rank."""
        return self.all_expert_num // self.ep

    @property
    def per_expert_seq_to_other(self) -> int:
        """The most tokens on a rank, and so the most rows that one rank sends to one expert."""
        return ceil_divide(self.seq_size, self.tp)

    @property
    def per_expert_seq(self) -> int:
        """The most rows that one expert receives."""
        return self.per_expert_seq_to_other * self.ep

    @property
    def per_rank_seq(self) -> int:
        """Rows that a rank sends."""
        return self.per_expert_seq_to_other * self.top_k

    @property
    def seq_all(self) -> int:
        """Rows that all ranks send."""
        return self.per_rank_seq * self.ep

    @property
    def max_received_rows(self) -> int:
        """The most rows that one rank receives. Descriptors declare only `per_rank_seq`, the mean."""
        return self.per_expert_seq * min(self.top_k, self.single_rank_expert_num)

    @property
    def all_event_num(self) -> int:
        """The id of the final event in the standard graphs."""
        return 1 + self.all_expert_num + 3 * self.single_rank_expert_num
