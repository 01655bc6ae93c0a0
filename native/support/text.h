#pragma once

#include <cstring>
#include <string>
#include <string_view>

namespace aiv {

// A null-terminated string of fixed capacity, for memory that is shared or sent. Longer text is truncated.
template <size_t Capacity>
struct FixedString {
  char characters[Capacity];

  constexpr void set(std::string_view text) { characters[text.copy(characters, Capacity - 1)] = '\0'; }
  std::string get() const { return {characters, strnlen(characters, Capacity)}; }
};

// Formats a range of integers as Python formats a tuple.
template <typename Lengths>
std::string format_shape(const Lengths& lengths) {
  std::string text;
  for (const auto length : lengths) text += (text.empty() ? "" : ", ") + std::to_string(length);
  return "(" + text + (std::size(lengths) == 1 ? ",)" : ")");
}

}  // namespace aiv
