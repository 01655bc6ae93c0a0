#include "moe/token_routing.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "support/error.h"

namespace aiv::moe {
namespace {

Choices find_destinations(const Choices& expert_ids, int32_t local_expert_count, int64_t rank_count) {
  const int64_t top_k = expert_ids.slot_count, slot_count = std::min(top_k, rank_count);
  Choices destinations{std::vector<int32_t>(expert_ids.token_count * slot_count, kNoIndex),
                       expert_ids.token_count, slot_count, rank_count};
  std::vector<int64_t> last_token(rank_count, kNoIndex);
  for (int64_t token = 0; token < expert_ids.token_count; ++token) {
    int32_t* const first = destinations.group_ids.data() + token * slot_count;
    int32_t* last = first;
    for (const int32_t id : std::span(expert_ids.group_ids).subspan(token * top_k, top_k)) {
      if (id == kNoIndex) continue;
      const int32_t destination = id / local_expert_count;
      if (std::exchange(last_token[destination], token) != token) *last++ = destination;
    }
    std::sort(first, last);
  }
  return destinations;
}

// Copies a floating-point element, whose size is not known at compile time, without a call.
void copy_value(std::byte* out, const std::byte* source, int64_t bytes) {
  bytes == 2   ? copy_bytes(out, source, 2)
  : bytes == 4 ? copy_bytes(out, source, 4)
               : copy_bytes(out, source, 8);
}

}  // namespace

TokenRouting::TokenRouting(Choices expert_ids, int64_t rank, int64_t rank_count, bool is_flat,
                           int64_t alignment)
    : expert_ids_(std::move(expert_ids)),
      rank_(rank),
      rank_count_(rank_count),
      local_expert_count_(static_cast<int32_t>(expert_ids_.group_count / rank_count)),
      is_flat_(is_flat),
      alignment_(alignment),
      destinations_(find_destinations(expert_ids_, local_expert_count_, rank_count)),
      rank_permutation_(destinations_),
      first_rows_(rank_count) {
  const std::span<const int64_t> counts = rank_permutation_.get_group_sizes();
  std::exclusive_scan(counts.begin(), counts.end(), first_rows_.begin(), int64_t{0});
}

const TokenRouting::Receiver& TokenRouting::get_receiver() const {
  if (!receiver_) throw_bad_value("the first dispatch of this routing has not completed");
  return *receiver_;
}

const Permutation& TokenRouting::get_expert_permutation() const {
  return is_flat_ ? *get_receiver().identity : get_receiver().choices;
}

void TokenRouting::for_each_destination(int64_t token, auto visit) const {
  rank_permutation_.for_each_row(token, [&](int64_t choice, int64_t row) {
    const int32_t destination = destinations_.group_ids[choice];
    visit(destination, row - first_rows_[destination]);
  });
}

int32_t TokenRouting::get_local_id(int64_t choice, int32_t destination) const {
  const int32_t id = expert_ids_.group_ids[choice] - destination * local_expert_count_;
  return id >= 0 && id < local_expert_count_ ? id : kNoIndex;
}

int64_t TokenRouting::get_value_index(int64_t choice) const {
  const int64_t row = receiver_->choices.get_row_indices()[choice];
  return is_flat_ && row != kNoIndex ? choice : row;
}

Messages TokenRouting::create_token_messages(std::string_view descriptor, std::span<const int64_t> row_counts,
                                             const TokenOperands& operands) const {
  const int64_t id_bytes = receiver_ ? 0 : get_top_k() * sizeof(int32_t);
  return {{descriptor, receiver_ ? receiver_->handle_id : 0},
          row_counts,
          {id_bytes, operands.weights.row_bytes, operands.scales.row_bytes, operands.rows.row_bytes},
          rank_};
}

Messages TokenRouting::plan_tokens(std::string_view descriptor, const TokenOperands& operands) const {
  return create_token_messages(descriptor, rank_permutation_.get_group_sizes(), operands);
}

void TokenRouting::pack_tokens(const TokenOperands& operands, const Messages& messages) const {
  const int64_t top_k = get_top_k();
  for (int64_t token = 0; token < get_token_count(); ++token) {
    for_each_destination(token, [&](int32_t destination, int64_t index) {
      const auto pack = [&](Section section, const ByteRows& source) {
        copy_bytes(messages.get_section(destination, section).get_row(index), source.get_row(token),
                   source.row_bytes);
      };
      pack(kWeightSection, operands.weights);
      pack(kScaleSection, operands.scales);
      if (destination != rank_) pack(kRowSection, operands.rows);
      if (receiver_) return;
      std::byte* const local_ids = messages.get_section(destination, kIdSection).get_row(index);
      for (int64_t slot = 0; slot < top_k; ++slot) {
        const int32_t id = get_local_id(token * top_k + slot, destination);
        copy_bytes(local_ids + slot * sizeof id, &id, sizeof id);
      }
    });
  }
}

TokenRouting::Receiver TokenRouting::create_receiver(const Messages& messages, int64_t handle_id,
                                                     std::vector<int64_t> row_counts) const {
  const int64_t token_count = std::reduce(row_counts.begin(), row_counts.end());
  const int64_t first_local_token = std::reduce(row_counts.begin(), row_counts.begin() + rank_);
  std::vector<int32_t> ids(token_count * get_top_k());
  for (int64_t source = 0, token = 0; source < rank_count_; token += row_counts[source++]) {
    const ByteRows section = messages.get_section(source, kIdSection);
    copy_bytes(ids.data() + token * get_top_k(), section.data, section.get_total_bytes());
  }
  Choices local_ids = validate_expert_ids(ids.data(), token_count, get_top_k(), local_expert_count_);
  Permutation choices(local_ids, alignment_);
  std::optional<Permutation> identity;
  if (is_flat_) identity.emplace(Choices{std::vector<int32_t>(token_count), token_count, 1, 1});
  return {handle_id,          std::move(row_counts), first_local_token, std::move(local_ids),
          std::move(choices), std::move(identity)};
}

std::optional<Messages> TokenRouting::receive_tokens(std::string_view descriptor,
                                                     const TokenOperands& operands,
                                                     std::span<std::byte> buffer) {
  const std::vector<MessageHeader> headers = read_headers(buffer, rank_count_);
  std::vector<int64_t> row_counts(rank_count_);
  std::ranges::transform(headers, row_counts.begin(), &MessageHeader::row_count);
  row_counts[rank_] = rank_permutation_.get_group_sizes()[rank_];
  Messages messages =
      create_token_messages(descriptor, receiver_ ? receiver_->row_counts : row_counts, operands);
  if (!messages.attach_received(buffer.data(), headers)) return std::nullopt;
  if (!receiver_) receiver_ = create_receiver(messages, headers[0].sequence_number, std::move(row_counts));
  return messages;
}

std::vector<std::byte*> TokenRouting::get_received_addresses(const Messages& messages, Section section,
                                                             const ByteRows& local_rows) const {
  std::vector<std::byte*> addresses;
  addresses.reserve(receiver_->local_ids.token_count);
  for (int64_t source = 0; source < rank_count_; ++source) {
    if (source == rank_ && section == kRowSection) {
      for (int64_t token = 0; token < get_token_count(); ++token) {
        for_each_destination(token, [&](int32_t destination, int64_t) {
          if (destination == rank_) addresses.push_back(local_rows.get_row(token));
        });
      }
    } else {
      const ByteRows entries = messages.get_section(source, section);
      for (int64_t index = 0; index < entries.row_count; ++index) addresses.push_back(entries.get_row(index));
    }
  }
  return addresses;
}

void TokenRouting::unpack_tokens(const Messages& messages, const ByteRows& local_rows,
                                 const TokenOperands& out) const {
  const Permutation& permutation = get_expert_permutation();
  if (out.rows.row_bytes != 0)
    permutation.permute(get_received_addresses(messages, kRowSection, local_rows), out.rows);
  if (out.scales.row_bytes != 0)
    permutation.permute(get_received_addresses(messages, kScaleSection), out.scales);
  if (out.weights.get_total_bytes() == 0) return;

  zero_bytes(out.weights.data, out.weights.get_total_bytes());
  const int64_t top_k = get_top_k(), value_bytes = out.weights.row_bytes / (is_flat_ ? top_k : 1);
  for (int64_t source = 0, choice = 0; source < rank_count_; ++source) {
    const ByteRows weights = messages.get_section(source, kWeightSection);
    for (int64_t entry = 0; entry < weights.row_count * top_k; ++entry, ++choice) {
      if (const int64_t index = get_value_index(choice); index != kNoIndex)
        copy_value(out.weights.data + index * value_bytes, weights.data + entry * value_bytes, value_bytes);
    }
  }
}

std::vector<double> TokenRouting::read_choice_weights(const FloatRows* weights) const {
  if (!weights) return {};
  const std::vector<double> row_weights = weights->read_all();
  const std::span<const int64_t> rows = get_expert_permutation().get_row_indices();
  std::vector<double> choice_weights(rows.size());
  std::ranges::transform(rows, choice_weights.begin(),
                         [&](int64_t row) { return row == kNoIndex ? 0 : row_weights[row]; });
  return choice_weights;
}

void TokenRouting::unpack_gradients(const Messages& messages, const FloatRows& local_gradients,
                                    const FloatRows& weights, const FloatRows* rows,
                                    const FloatRows& row_gradients, const FloatRows& weight_gradients) const {
  const Permutation& permutation = get_expert_permutation();
  const std::vector<std::byte*> gradients = get_received_addresses(messages, kRowSection, local_gradients);
  const std::vector<double> choice_weights = read_choice_weights(&weights);
  if (!rows) return permutation.permute_scaled(gradients, choice_weights, row_gradients);
  std::vector<double> row_products(permutation.get_row_count());
  permutation.permute_scaled(
      gradients, choice_weights, row_gradients, [&](const std::byte* gradient, int64_t row) {
        row_products[row] = rows->get_kernels().dot(gradient, rows->get_row(row), rows->width);
      });
  weight_gradients.write(0, std::span(row_products));
}

Messages TokenRouting::plan_sums(std::string_view descriptor, const FloatRows& rows,
                                 int64_t value_bytes) const {
  return {{descriptor, get_handle_id()},
          get_receive_counts(),
          {0, get_top_k() * value_bytes, 0, rows.row_bytes},
          rank_};
}

void TokenRouting::pack_sums(const FloatRows& rows, const FloatRows* weights, const std::byte* values,
                             int64_t value_bytes, const Messages& messages) const {
  const Permutation& permutation = get_expert_permutation();
  const std::vector<double> choice_weights = read_choice_weights(weights);
  RowSum sum(rows);
  for (int64_t source = 0, first = 0; source < rank_count_; first += receiver_->row_counts[source++]) {
    const ByteRows sums = messages.get_section(source, kRowSection);
    for (int64_t index = 0; index < sums.row_count; ++index)
      permutation.sum_token(first + index, rows, choice_weights, sum, sums.get_row(index));

    if (value_bytes == 0) continue;
    const ByteRows entries = messages.get_section(source, kWeightSection);
    zero_bytes(entries.data, entries.get_total_bytes());
    for (int64_t entry = 0; entry < entries.row_count * get_top_k(); ++entry) {
      if (const int64_t index = get_value_index(first * get_top_k() + entry); index != kNoIndex)
        copy_value(entries.data + entry * value_bytes, values + index * value_bytes, value_bytes);
    }
  }
}

std::optional<Messages> TokenRouting::receive_sums(std::string_view descriptor, const FloatRows& rows,
                                                   int64_t value_bytes, std::span<std::byte> buffer) const {
  Messages messages({descriptor, get_handle_id()}, rank_permutation_.get_group_sizes(),
                    {0, get_top_k() * value_bytes, 0, rows.row_bytes}, rank_);
  if (!messages.attach_received(buffer.data(), read_headers(buffer, rank_count_))) return std::nullopt;
  return messages;
}

void TokenRouting::unpack_sums(const Messages& messages, const FloatRows& rows, const FloatRows* weights,
                               const FloatRows& out, const ByteRows& values_out) const {
  const Permutation& permutation = get_expert_permutation();
  const std::vector<double> choice_weights = read_choice_weights(weights);
  // The local partial sum is rounded like the others, so a result does not depend on the token's rank.
  RowSum local_sum(rows), total(rows);
  for (int64_t token = 0; token < get_token_count(); ++token) {
    for_each_destination(token, [&](int32_t destination, int64_t index) {
      if (destination != rank_)
        return total.add(messages.get_section(destination, kRowSection).get_row(index));
      // The kernel reads a block of each term before it writes that block, so a term may be the output.
      permutation.sum_token(receiver_->first_local_token + index, rows, choice_weights, local_sum,
                            out.get_row(token));
      total.add(out.get_row(token));
    });
    total.write(out.get_row(token));
  }
  if (values_out.get_total_bytes() == 0) return;

  zero_bytes(values_out.data, values_out.get_total_bytes());
  const int64_t top_k = get_top_k(), value_bytes = values_out.row_bytes / top_k;
  for (int64_t token = 0; token < get_token_count(); ++token) {
    for_each_destination(token, [&](int32_t destination, int64_t index) {
      const std::byte* const values = messages.get_section(destination, kWeightSection).get_row(index);
      for (int64_t slot = 0; slot < top_k; ++slot) {
        if (get_local_id(token * top_k + slot, destination) != kNoIndex)
          copy_value(values_out.get_row(token) + slot * value_bytes, values + slot * value_bytes,
                     value_bytes);
      }
    });
  }
}

}  // namespace aiv::moe
