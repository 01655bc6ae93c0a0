// The mapping between tokens and rows that are sorted by group, where a group is an expert or a rank.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "moe/rows.h"

namespace aiv::moe {

inline constexpr int32_t kNoIndex = -1;

// `group_ids` is [token_count, slot_count]. Each entry is kNoIndex or in [0, group_count).
struct Choices {
  std::vector<int32_t> group_ids;
  int64_t token_count;
  int64_t slot_count;
  int64_t group_count;
};

// Throws if an id is neither -1 nor in [0, expert_count), or occurs twice for one token.
template <typename Id>
Choices validate_expert_ids(const Id* ids, int64_t token_count, int64_t top_k, int64_t expert_count);

// The address of each token, so that the tokens need not be in one array.
using TokenAddresses = std::span<std::byte* const>;

std::vector<std::byte*> get_row_addresses(const ByteRows& rows);

// One row for each choice of a group, sorted by group and then by token. Callers validate the shapes.
// `weights` is [token_count, slot_count], or empty for weights of 1.
class Permutation {
 public:
  // Pads the rows of each group to a multiple of `alignment`.
  explicit Permutation(const Choices& choices, int64_t alignment = 1);

  int64_t get_token_count() const { return token_count_; }
  int64_t get_slot_count() const { return slot_count_; }
  int64_t get_row_count() const { return row_count_; }

  // Padding included.
  std::span<const int64_t> get_group_sizes() const { return group_sizes_; }

  // The row of each choice, or kNoIndex: [token_count, slot_count].
  std::span<const int64_t> get_row_indices() const { return row_indices_; }

  // Calls `visit(choice, row)` for each row of `token`, in slot order. `choice` indexes [tokens, slots].
  void for_each_row(int64_t token, auto visit) const {
    for (int64_t choice = token * slot_count_; choice < (token + 1) * slot_count_; ++choice) {
      if (row_indices_[choice] != kNoIndex) visit(choice, row_indices_[choice]);
    }
  }

  // Copies each token to its rows, and zeroes the padding.
  void permute(TokenAddresses tokens, const ByteRows& out) const;

  // The same, with each row multiplied by the weight of its choice. The tokens have the type of `out`.
  // `visit` is called for each row while its token is in cache.
  using RowVisitor = std::function<void(const std::byte* token, int64_t row)>;
  void permute_scaled(TokenAddresses tokens, std::span<const double> weights, const FloatRows& out,
                      const RowVisitor& visit = {}) const;

  // Writes the weighted sum of the rows of `token`, in slot order.
  void sum_token(int64_t token, const FloatRows& rows, std::span<const double> weights, RowSum& sum,
                 std::byte* out) const;

  // For each choice, the dot product of its token and its row, or 0. The tokens have the type of `rows`.
  std::vector<double> compute_dot_products(TokenAddresses tokens, const FloatRows& rows) const;

 private:
  void zero_padding(const ByteRows& out) const;

  int64_t token_count_, slot_count_, row_count_ = 0;
  std::vector<int64_t> group_sizes_, row_indices_;
  std::vector<int64_t> unpadded_ends_;  // By group: the index after its last row that is not padding.
};

}  // namespace aiv::moe
