#include "moe/permutation.h"

#include <utility>

#include "support/error.h"
#include "support/units.h"

namespace aiv::moe {
namespace {

// From this size an output would only evict itself from the caches, so it is written past them.
constexpr int64_t kMinStreamedBytes = 16 * MiB;
constexpr int64_t kMinStreamedRowBytes = 1 * KiB;

bool should_stream(const ByteRows& out) {
  return out.get_total_bytes() >= kMinStreamedBytes && out.row_bytes >= kMinStreamedRowBytes;
}

}  // namespace

template <typename Id>
Choices validate_expert_ids(const Id* ids, int64_t token_count, int64_t top_k, int64_t expert_count) {
  Choices choices{std::vector<int32_t>(token_count * top_k), token_count, top_k, expert_count};
  std::vector<int64_t> last_token(expert_count, kNoIndex);
  for (int64_t token = 0, choice = 0; token < token_count; ++token) {
    for (int64_t slot = 0; slot < top_k; ++slot, ++choice) {
      const Id id = ids[choice];
      choices.group_ids[choice] = static_cast<int32_t>(id);
      if (std::cmp_equal(id, kNoIndex)) continue;
      if (std::cmp_less(id, 0) || std::cmp_greater_equal(id, expert_count)) {
        throw_bad_value("expert_ids: token ", token, " names expert ", id, "; ids run from 0 to ",
                        expert_count - 1, ", or are -1 for no expert");
      }
      if (std::exchange(last_token[id], token) == token)
        throw_bad_value("expert_ids: token ", token, " names expert ", id, " more than once");
    }
  }
  return choices;
}

template Choices validate_expert_ids(const int32_t*, int64_t, int64_t, int64_t);
template Choices validate_expert_ids(const int64_t*, int64_t, int64_t, int64_t);
template Choices validate_expert_ids(const uint64_t*, int64_t, int64_t, int64_t);

std::vector<std::byte*> get_row_addresses(const ByteRows& rows) {
  std::vector<std::byte*> addresses(rows.row_count);
  for (int64_t row = 0; row < rows.row_count; ++row) addresses[row] = rows.get_row(row);
  return addresses;
}

Permutation::Permutation(const Choices& choices, int64_t alignment)
    : token_count_(choices.token_count),
      slot_count_(choices.slot_count),
      group_sizes_(choices.group_count),
      row_indices_(choices.group_ids.size()),
      unpadded_ends_(choices.group_count) {
  for (const int32_t group : choices.group_ids) {
    if (group != kNoIndex) ++group_sizes_[group];
  }
  for (int64_t group = 0; group < choices.group_count; ++group) {
    if (alignment != 1) group_sizes_[group] = round_up(group_sizes_[group], alignment);
    unpadded_ends_[group] = std::exchange(row_count_, row_count_ + group_sizes_[group]);
  }
  for (size_t choice = 0; choice < row_indices_.size(); ++choice) {
    const int32_t group = choices.group_ids[choice];
    row_indices_[choice] = group == kNoIndex ? kNoIndex : unpadded_ends_[group]++;
  }
}

void Permutation::zero_padding(const ByteRows& out) const {
  int64_t end = 0;
  for (size_t group = 0; group < group_sizes_.size(); ++group) {
    end += group_sizes_[group];
    zero_bytes(out.get_row(unpadded_ends_[group]), (end - unpadded_ends_[group]) * out.row_bytes);
  }
}

void Permutation::permute(TokenAddresses tokens, const ByteRows& out) const {
  const bool is_streamed = should_stream(out);
  for (int64_t token = 0; token < token_count_; ++token) {
    for_each_row(token, [&](int64_t, int64_t row) {
      if (is_streamed) return active_kernels->stream_row(out.get_row(row), tokens[token], out.row_bytes);
      copy_bytes(out.get_row(row), tokens[token], out.row_bytes);
    });
  }
  active_kernels->finish_streaming();
  zero_padding(out);
}

void Permutation::permute_scaled(TokenAddresses tokens, std::span<const double> weights, const FloatRows& out,
                                 const RowVisitor& visit) const {
  if (weights.empty() && !visit) return permute(tokens, out);
  RowSum product(out);
  std::vector<std::byte> staging_row(should_stream(out) ? out.row_bytes : 0);
  for (int64_t token = 0; token < token_count_; ++token) {
    for_each_row(token, [&](int64_t choice, int64_t row) {
      if (visit) visit(tokens[token], row);
      product.add(tokens[token], weights.empty() ? 1 : weights[choice]);
      if (staging_row.empty()) return product.write(out.get_row(row));
      product.write(staging_row.data());
      active_kernels->stream_row(out.get_row(row), staging_row.data(), out.row_bytes);
    });
  }
  active_kernels->finish_streaming();
  zero_padding(out);
}

void Permutation::sum_token(int64_t token, const FloatRows& rows, std::span<const double> weights,
                            RowSum& sum, std::byte* out) const {
  for_each_row(token, [&](int64_t choice, int64_t row) {
    sum.add(rows.get_row(row), weights.empty() ? 1 : weights[choice]);
  });
  sum.write(out);
}

std::vector<double> Permutation::compute_dot_products(TokenAddresses tokens, const FloatRows& rows) const {
  std::vector<double> products(row_indices_.size());
  for (int64_t token = 0; token < token_count_; ++token) {
    for_each_row(token, [&](int64_t choice, int64_t row) {
      products[choice] = rows.get_kernels().dot(tokens[token], rows.get_row(row), rows.width);
    });
  }
  return products;
}

}  // namespace aiv::moe
