"""The inputs of a dispatch on every rank of a job, and the exact results, computed with plain loops."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    tokens: np.ndarray
    tokens_per_expert: np.ndarray
    weights: np.ndarray
    scales: np.ndarray
    expert_ids: np.ndarray | None


def assert_identical(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


class DispatchCase:
    """`tokens` has a count for each rank. `routing` is even, skewed, masked or all_masked."""

    def __init__(
        self,
        tokens,
        *,
        local=3,
        top_k=3,
        width=37,
        dtype=np.float32,
        weight_dtype=np.float32,
        scale_shape=(),
        routing="even",
        layout="expert_major",
        alignment=1,
        seed=0,
    ):
        self._random = random = np.random.default_rng(seed)
        self.size, self.local, self.num_experts = len(tokens), local, local * len(tokens)
        self.layout, self.options = layout, {"layout": layout, "alignment": alignment}
        bias = np.arange(self.num_experts) * 2 if routing == "skewed" else 0
        self.ids = [
            (random.standard_normal((n, self.num_experts)) + bias).argsort()[:, :top_k] for n in tokens
        ]
        for ids in self.ids:
            ids[random.random(ids.shape) < {"masked": 0.4, "all_masked": 1}.get(routing, 0)] = -1
        self.x = self.create_rows(tokens, width, dtype)
        self.weights = [random.random(ids.shape).astype(weight_dtype) for ids in self.ids]
        self.scales = [random.random((n, *scale_shape), np.float32) for n in tokens]
        # For each rank and received row: (source, token, slot), with slot None if flat; None for padding.
        self.origins, self._counts = zip(
            *(self._order_rows(r, alignment) for r in range(self.size)), strict=True
        )

    def create_rows(self, counts, width, dtype):
        return [(self._random.standard_normal((n, width)) * 20).astype(dtype) for n in counts]

    def create_expert_outputs(self, width, dtype):
        outputs = self.create_rows(map(len, self.origins), width, dtype)
        for output, origins in zip(outputs, self.origins, strict=True):
            output[[row for row, origin in enumerate(origins) if origin is None]] = np.nan
        return outputs

    def get_inputs(self, rank):
        return self.x[rank], self.ids[rank], self.weights[rank]

    def _order_rows(self, rank, alignment):
        origins, counts = [], []
        for expert in range(rank * self.local, (rank + 1) * self.local):
            rows = [
                (q, t, k) for q, ids in enumerate(self.ids) for t, k in np.argwhere(ids == expert).tolist()
            ]
            origins += rows + [None] * (-len(rows) % alignment)
            counts.append(len(origins) - sum(counts))
        if self.layout == "flat":
            origins = [(q, t, None) for q, t in sorted({origin[:2] for origin in origins})]
        return origins, np.array(counts, np.int64)

    def gather_rows(self, arrays, rank):
        """Returns what `rank` receives of `arrays`, which has one array for each source rank."""
        out = np.zeros((len(self.origins[rank]), *arrays[0].shape[1:]), arrays[0].dtype)
        for row, origin in enumerate(self.origins[rank]):
            if origin:
                out[row] = arrays[origin[0]][origin[1]]
        return out

    def compute_dispatch(self, rank):
        weights, local_ids = self.gather_rows(self.weights, rank), None
        if self.layout == "flat":
            ids = self.gather_rows(self.ids, rank)
            local_ids = np.where(ids // self.local == rank, ids % self.local, -1)
            weights[local_ids < 0] = 0
        else:
            slots = np.array([origin[2] if origin else 0 for origin in self.origins[rank]], int)
            weights = weights[np.arange(len(slots)), slots]
        rows, scales = self.gather_rows(self.x, rank), self.gather_rows(self.scales, rank)
        return Expected(rows, self._counts[rank], weights, scales, local_ids)

    def assert_dispatch(self, received, rank, to_array=np.asarray):
        for name, expected in self.compute_dispatch(rank)._asdict().items():
            actual = getattr(received, name)
            if expected is None:
                assert actual is None
            elif not (name == "scales" and actual is None):
                assert_identical(to_array(actual), expected)

    def compute_combine(self, outputs, rank, weighted=True):
        """Each expert rank sums in slot order and rounds; the token's rank sums those in rank order."""
        dtype = outputs[0].dtype
        compute_type = np.promote_types(dtype, np.float32)
        total = np.zeros((len(self.x[rank]), outputs[0].shape[1]), compute_type)
        for output, origins in zip(outputs, self.origins, strict=True):
            partial = np.zeros_like(total)
            for (_, token, slot), row in sorted((o, r) for r, o in enumerate(origins) if o and o[0] == rank):
                weight = self.weights[rank][token, slot] if weighted and slot is not None else 1
                partial[token] += output[row].astype(compute_type) * compute_type.type(weight)
            total += partial.astype(dtype).astype(compute_type)
        return total.astype(dtype)
