// Compiled once per instruction set; AIV_ROUTINES names the table that this copy defines.
#include "reduction/routines.h"

#include "reduction/arithmetic.h"

namespace aiv::reduction {
namespace {

// A reducer's `run<kWidth>(source_count, load_vector, store_vector)` reduces kWidth adjacent vectors. It
// reads every source before it stores, so the output may be one of them.
template <typename R>
struct StepwiseReducer {
  using Lanes = typename R::Lanes;

  template <size_t kWidth>
  [[gnu::always_inline]] static void run(size_t source_count, auto load_vector, auto store_vector) {
    Lanes totals[kWidth];
    for (size_t i = 0; i < kWidth; ++i) totals[i] = R::encode(load_vector(0, i));
    size_t source = 1;
    do {
      for (size_t i = 0; i < kWidth; ++i)
        totals[i] = R::combine(totals[i], R::encode(load_vector(source, i)));
    } while (++source < source_count);
    for (size_t i = 0; i < kWidth; ++i) store_vector(i, R::decode(totals[i]));
  }
};

template <typename F>
struct MeanReducer {
  using Lanes = typename F::Lanes;
  using Scalar = typename F::Scalar;
  using W = decltype(F::to_wide(Lanes{}));
  using Reals = typename W::Reals;

  // A power of two above the largest source count, so that a sum of values divided by it cannot overflow.
  static constexpr Scalar kOverflowScale = 1024;

  template <size_t kWidth>
  [[gnu::always_inline]] static void run(size_t source_count, auto load_vector, auto store_vector) {
    W means[kWidth];
    for (size_t i = 0; i < kWidth; ++i) means[i] = F::to_wide(load_vector(0, i));
    size_t source = 1;
    do {
      for (size_t i = 0; i < kWidth; ++i)
        means[i] = transform(kAdd, means[i], F::to_wide(load_vector(source, i)));
    } while (++source < source_count);

    const Scalar divisor = Scalar(source_count), reciprocal = 1 / divisor;
    const bool is_reciprocal_exact = (source_count & (source_count - 1)) == 0;
    Lanes results[kWidth], max_magnitude{};
    for (size_t i = 0; i < kWidth; ++i) {
      for (Reals& part : means[i].parts) part = is_reciprocal_exact ? part * reciprocal : part / divisor;
      results[i] = F::from_wide(means[i]);
      max_magnitude = kMax(max_magnitude, Lanes(results[i] & F::kMagnitude));
    }
    if (has_nonzero_lane(max_magnitude >= F::kInfinity)) [[unlikely]] {
      for (size_t i = 0; i < kWidth; ++i) {
        results[i] =
            correct_overflow(results[i], source_count, [=](size_t index) { return load_vector(index, i); });
      }
    }
    for (size_t i = 0; i < kWidth; ++i) store_vector(i, results[i]);
  }

  // Recomputes the lanes that are not finite. The others are kept, as scaling loses the low bits of tiny
  // values.
  [[gnu::noinline]] static Lanes correct_overflow(Lanes mean, size_t source_count, auto load_source) {
    W sum{};
    for (size_t source = 0; source < source_count; ++source) {
      sum = transform([](Reals total, Reals value) { return total + value / kOverflowScale; }, sum,
                      F::to_wide(load_source(source)));
    }
    const W scaled_mean =
        transform([=](Reals total) { return total / Scalar(source_count) * kOverflowScale; }, sum);
    return (mean & F::kMagnitude) < F::kInfinity ? mean : F::canonicalize_nan(F::from_wide(scaled_mean));
  }
};

template <typename Reducer, size_t kWidth>
[[gnu::always_inline]] inline void reduce_vectors(std::byte* out, const std::byte* const* sources,
                                                  size_t source_count, uint64_t offset) {
  using Lanes = typename Reducer::Lanes;
  Reducer::template run<kWidth>(
      source_count,
      [=](size_t source, size_t vector) {
        return load<Lanes>(sources[source] + offset + vector * sizeof(Lanes));
      },
      [=](size_t vector, Lanes value) { store(out + offset + vector * sizeof(Lanes), value); });
}

// Reduces less than a vector, with the same arithmetic.
template <typename Reducer>
[[gnu::noinline]] void reduce_partial_vector(std::byte* out, const std::byte* const* sources,
                                             size_t source_count, uint64_t offset, size_t bytes) {
  using Lanes = typename Reducer::Lanes;
  Reducer::template run<1>(
      source_count, [=](size_t source, size_t) { return load_part<Lanes>(sources[source] + offset, bytes); },
      [=](size_t, Lanes value) { store_part(out + offset, value, bytes); });
}

template <typename Reducer>
void reduce_buffers(std::byte* out, const std::byte* const* sources, size_t source_count, uint64_t bytes) {
  using Lanes = typename Reducer::Lanes;
  constexpr size_t kStep = sizeof(Lanes);
  constexpr size_t kWidth = 4;  // Independent dependency chains, to hide the latency of a step.
  uint64_t offset = 0;
  // NumPy aligns arrays to 16 bytes only, and vectors that straddle cache lines take up to 1.6 times as long.
  const size_t head_bytes = -reinterpret_cast<uintptr_t>(out) % kStep;
  if (bytes >= 64 * kStep && head_bytes > 0 && head_bytes % sizeof(Lanes{}[0]) == 0) {
    reduce_partial_vector<Reducer>(out, sources, source_count, 0, head_bytes);
    offset = head_bytes;
  }
  for (; offset + kWidth * kStep <= bytes; offset += kWidth * kStep) {
    reduce_vectors<Reducer, kWidth>(out, sources, source_count, offset);
  }
  for (; offset + kStep <= bytes; offset += kStep)
    reduce_vectors<Reducer, 1>(out, sources, source_count, offset);
  if (offset < bytes) reduce_partial_vector<Reducer>(out, sources, source_count, offset, bytes - offset);
}

template <typename R>
constexpr Routine kStepwise = reduce_buffers<StepwiseReducer<R>>;

// Sums and products are taken unsigned, where they wrap.
template <typename Lane, typename Unsigned = Lane>
constexpr Routines::OfType kInteger = {
    {kStepwise<IntegerReduction<Unsigned, kAdd>>, kStepwise<IntegerReduction<Unsigned, kMultiply>>,
     kStepwise<IntegerReduction<Lane, kMax>>, kStepwise<IntegerReduction<Lane, kMin>>},
    nullptr};

template <typename F>
constexpr Routines::OfType kFloating = {
    {kStepwise<RoundedReduction<F, kAdd>>, kStepwise<RoundedReduction<F, kMultiply>>,
     kStepwise<ExtremeReduction<F, true>>, kStepwise<ExtremeReduction<F, false>>},
    reduce_buffers<MeanReducer<F>>};

}  // namespace

// In DataType's order.
constinit const Routines AIV_ROUTINES = {
    kInstructionSet,
    {kInteger<int8_t, uint8_t>, kInteger<int16_t, uint16_t>, kInteger<int32_t, uint32_t>, kFloating<Fp16>,
     kFloating<Fp32>, kInteger<int64_t, uint64_t>, kInteger<uint64_t>, kInteger<uint8_t>, kInteger<uint16_t>,
     kInteger<uint32_t>, kFloating<Fp64>, kFloating<Bf16>}};

}  // namespace aiv::reduction
