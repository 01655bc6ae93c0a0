// One rank's side of a dispatch and of the calls that reuse its routing. Two permutations compose it:
//
//   tokens --(rank permutation)--> one row per destination rank --(exchange)-->
//   received tokens --(expert permutation)--> one row per local expert
//
// Rows that stay on this rank skip the exchange: they are read where the caller has them.
#pragma once

#include <optional>

#include "moe/messages.h"
#include "moe/permutation.h"

namespace aiv::moe {

// What travels toward the experts. The rows of an operand that is absent have 0 bytes.
struct TokenOperands {
  ByteRows rows, weights, scales;
};

// Callers validate the shapes. Per-choice values, which are weights and their gradients, are [tokens, top_k]
// on the tokens' rank. On the experts' rank they have one element per row, or top_k in the flat layout.
class TokenRouting {
 public:
  TokenRouting(Choices expert_ids, int64_t rank, int64_t rank_count, bool is_flat, int64_t alignment);

  int64_t get_token_count() const { return expert_ids_.token_count; }
  int64_t get_top_k() const { return expert_ids_.slot_count; }
  int64_t get_rank_count() const { return rank_count_; }
  bool is_flat() const { return is_flat_; }
  const Permutation& get_rank_permutation() const { return rank_permutation_; }

  // The rest is known once the first dispatch has been received, and throws before.
  int64_t get_handle_id() const { return get_receiver().handle_id; }
  std::span<const int64_t> get_receive_counts() const { return get_receiver().row_counts; }
  const Choices& get_local_expert_ids() const { return get_receiver().local_ids; }
  std::span<const int64_t> get_tokens_per_expert() const { return get_receiver().choices.get_group_sizes(); }
  const Permutation& get_expert_permutation() const;

  // Toward the experts. `receive_*` returns nothing if the calls of the ranks differ.
  Messages plan_tokens(std::string_view descriptor, const TokenOperands& operands) const;
  void pack_tokens(const TokenOperands& operands, const Messages& messages) const;
  std::optional<Messages> receive_tokens(std::string_view descriptor, const TokenOperands& operands,
                                         std::span<std::byte> buffer);
  void unpack_tokens(const Messages& messages, const ByteRows& local_rows, const TokenOperands& out) const;

  // The backward pass of a weighted sum of `rows`, where the messages hold the gradient of the result.
  // `weight_gradients` is computed only if `rows` is given.
  void unpack_gradients(const Messages& messages, const FloatRows& local_gradients, const FloatRows& weights,
                        const FloatRows* rows, const FloatRows& row_gradients,
                        const FloatRows& weight_gradients) const;

  // Toward the tokens. A token's result is the sum, in rank order, of each rank's rounded partial sum.
  // `values` are per-choice values to return, of `value_bytes` each.
  Messages plan_sums(std::string_view descriptor, const FloatRows& rows, int64_t value_bytes) const;
  void pack_sums(const FloatRows& rows, const FloatRows* weights, const std::byte* values,
                 int64_t value_bytes, const Messages& messages) const;
  std::optional<Messages> receive_sums(std::string_view descriptor, const FloatRows& rows,
                                       int64_t value_bytes, std::span<std::byte> buffer) const;
  void unpack_sums(const Messages& messages, const FloatRows& rows, const FloatRows* weights,
                   const FloatRows& out, const ByteRows& values_out) const;

 private:
  struct Receiver {
    int64_t handle_id;
    std::vector<int64_t> row_counts;  // By source rank.
    int64_t first_local_token;        // The index of this rank's first token among those received.
    Choices local_ids;
    Permutation choices;
    std::optional<Permutation> identity;  // In the flat layout.
  };

  const Receiver& get_receiver() const;
  Messages create_token_messages(std::string_view descriptor, std::span<const int64_t> row_counts,
                                 const TokenOperands& operands) const;
  Receiver create_receiver(const Messages& messages, int64_t handle_id,
                           std::vector<int64_t> row_counts) const;

  // Calls `visit(destination, index)` for each message that holds `token`, in rank order.
  void for_each_destination(int64_t token, auto visit) const;

  // The index of a choice's expert among those of `destination`, or kNoIndex.
  int32_t get_local_id(int64_t choice, int32_t destination) const;

  // The index of a received choice's value on this rank, or kNoIndex.
  int64_t get_value_index(int64_t choice) const;

  // The address of each received token's entry. `local_rows` holds the rows that skipped the exchange.
  std::vector<std::byte*> get_received_addresses(const Messages& messages, Section section,
                                                 const ByteRows& local_rows = {}) const;
  std::vector<double> read_choice_weights(const FloatRows* weights) const;

  Choices expert_ids_;
  int64_t rank_, rank_count_;
  int32_t local_expert_count_;
  bool is_flat_;
  int64_t alignment_;
  Choices destinations_;  // The distinct ranks of each token, ascending.
  Permutation rank_permutation_;
  std::vector<int64_t> first_rows_;  // By destination, in `rank_permutation_`.
  std::optional<Receiver> receiver_;
};

}  // namespace aiv::moe
