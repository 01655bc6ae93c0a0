// Matmuls of an expert that has bfloat16 weights and few rows. They are bound by the traffic of the weights,
// so these kernels convert in registers, where a BLAS would need a float32 copy. They accumulate in float32.
#pragma once

#include "moe/rows.h"

namespace aiv::moe {

// Both dimensions of the weights must be multiples of this.
inline constexpr int64_t kThinMatmulAlignment = 16;

// Whether this CPU can run them: they need AVX2 and FMA.
bool supports_thin_matmul();

// out = rows @ weights, or rows @ weights.T. The weights are bfloat16; the others have any type.
void multiply_by_weights(const FloatRows& rows, const FloatRows& weights, bool is_transposed,
                         const FloatRows& out);

// out = left.T @ right, of any types.
void compute_weight_gradient(const FloatRows& left, const FloatRows& right, const FloatRows& out);

}  // namespace aiv::moe
