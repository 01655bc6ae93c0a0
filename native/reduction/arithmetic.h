// What each reduction does to vectors of each element type. As in vector.h, everything has internal linkage.
//
// A reduction passes each source through `encode`, combines the results with `combine`, and stores the
// `decode` of the last.
#pragma once

#include "reduction/vector.h"

namespace aiv::reduction {
namespace {

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMultiply = [](auto a, auto b) { return a * b; };
constexpr auto kMax = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto kMin = [](auto a, auto b) { return a < b ? a : b; };

template <typename Lane, auto kOperator>
struct IntegerReduction {
  using Lanes = Vector<Lane>;
  static Lanes encode(Lanes value) { return value; }
  static Lanes combine(Lanes a, Lanes b) { return kOperator(a, b); }
  static Lanes decode(Lanes value) { return value; }
};

// A floating-point format, whose values we hold as signed integers. Each of the four below adds
// `to_wide`, which converts a vector exactly to kParts vectors of Scalar, and `from_wide`, which rounds back.
template <typename SignedLane, typename UnsignedLane, int kMantissaBits>
struct Format {
  using Signed = SignedLane;
  using Unsigned = UnsignedLane;
  static constexpr Signed kMagnitude = Unsigned(-1) >> 1;
  static constexpr Signed kMantissa = (Signed{1} << kMantissaBits) - 1;
  static constexpr Signed kInfinity = kMagnitude - kMantissa;
  static constexpr Signed kQuietNan = kInfinity + (kMantissa + 1) / 2;

  // Which NaN arithmetic yields depends on the CPU, and on the order that the compiler gave the operands.
  template <typename Lanes>
  static Lanes canonicalize_nan(Lanes value) {
    return (value & kMagnitude) > kInfinity ? kQuietNan : value;
  }
};

template <typename Scalar, size_t kCount>
struct Wide {
  using Reals = Vector<Scalar>;
  static constexpr size_t kParts = kCount;
  Reals parts[kParts];
};

template <typename Real, typename Base>
struct NativeFormat : Base {
  using Scalar = Real;
  using Lanes = Vector<typename Base::Signed>;
  using Reals = Vector<Real>;

  static Wide<Real, 1> to_wide(Lanes value) { return {{Reals(value)}}; }
  static Lanes from_wide(Wide<Real, 1> value) { return Lanes(value.parts[0]); }
  static Lanes canonicalize_nan(Lanes value) {
    return Reals(value) != Reals(value) ? Base::kQuietNan : value;
  }
};

using Fp32 = NativeFormat<float, Format<int32_t, uint32_t, 23>>;
using Fp64 = NativeFormat<double, Format<int64_t, uint64_t, 52>>;

// The 16-bit formats compute in fp32. It has over twice their precision, so rounding first to it and then to
// them gives the same as rounding once.
struct Fp16 : Format<int16_t, uint16_t, 10> {
  using Scalar = float;
  using Lanes = Halves;

  static Wide<float, 1> to_wide(Lanes value) { return {{widen(value)}}; }
  static Lanes from_wide(Wide<float, 1> value) { return narrow(value.parts[0]); }
};

struct Bf16 : Format<int16_t, uint16_t, 7> {
  using Scalar = float;
  using Lanes = Vector<int16_t>;

  using Pairs = Vector<uint32_t>;
  static constexpr uint32_t kUpper = 0xFFFF0000;

  // A bf16 is the upper half of a float, so even and odd lanes widen in place, with no shuffle.
  static Wide<float, 2> to_wide(Lanes value) {
    return {{Floats(Pairs(value) << 16), Floats(Pairs(value) & kUpper)}};
  }

  // A NaN's lower half stays zero in arithmetic, so rounding preserves it.
  static Lanes from_wide(Wide<float, 2> value) {
    using Bits = Vector<uint16_t>;
    const Pairs even = Pairs(value.parts[0]), odd = Pairs(value.parts[1]);
    const Bits kept = Bits((even >> 16) | (odd & kUpper));
    const Bits dropped = Bits((even & ~kUpper) | (odd << 16));
    return Lanes((dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept);
  }
};

// Applies `function` to each part of its Wide arguments.
template <typename W, typename... Rest>
[[gnu::always_inline]] inline W transform(auto function, W first, Rest... rest) {
  for (size_t part = 0; part < W::kParts; ++part)
    first.parts[part] = function(first.parts[part], rest.parts[part]...);
  return first;
}

template <typename F, auto kOperator>
struct RoundedReduction {
  using Lanes = typename F::Lanes;
  static Lanes encode(Lanes value) { return value; }
  static Lanes combine(Lanes a, Lanes b) {
    return F::from_wide(transform(kOperator, F::to_wide(a), F::to_wide(b)));
  }
  static Lanes decode(Lanes value) { return F::canonicalize_nan(value); }
};

// Max and Min compare integer keys, so no format needs converting. Flipping a negative value's magnitude
// sorts the values, -0 before +0, with the NaNs at both ends. Rotating by the number of NaNs of one sign then
// gathers them all at the end that the reduction selects.
template <typename F, bool kIsMax>
struct ExtremeReduction {
  using Lanes = Vector<typename F::Signed>;
  using Bits = Vector<typename F::Unsigned>;
  static constexpr typename F::Unsigned kRotation = kIsMax ? -F::kMantissa : F::kMantissa;

  static Lanes flip(Lanes value) { return value ^ ((value >> (8 * sizeof value[0] - 1)) & F::kMagnitude); }
  static Lanes encode(Lanes value) { return Lanes(Bits(flip(value)) + kRotation); }
  static Lanes combine(Lanes a, Lanes b) { return kIsMax ? kMax(a, b) : kMin(a, b); }
  static Lanes decode(Lanes key) { return flip(Lanes(Bits(key) - kRotation)); }
};

}  // namespace
}  // namespace aiv::reduction
