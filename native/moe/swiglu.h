// A row of `u` is [gate | up]. The gate is clamped to at most `limit`, and up to [-limit, limit]. An infinite
// limit gives the plain form. The operands may differ in type; if one is float64, so is the computation.
#pragma once

#include "moe/rows.h"

namespace aiv::moe {

// a = silu(gate) * up
void compute_swiglu(const FloatRows& u, const FloatRows& a, float limit);

// The gradient of `u`, given that of `a`. A value exactly at the limit keeps its gradient.
void compute_swiglu_gradient(const FloatRows& da, const FloatRows& u, const FloatRows& du, float limit);

}  // namespace aiv::moe
