#pragma once

#include <cstdint>
#include <string_view>

namespace aiv {

// Not cryptographic: it detects accidental differences only.
constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 32;
}

template <typename... Words>
constexpr uint64_t hash_of(Words... words) {
  uint64_t hash = 0x243F6A8885A308D3;
  ((hash = mix(hash, static_cast<uint64_t>(words))), ...);
  return hash;
}

template <typename Values>
constexpr uint64_t hash_list(const Values& values) {
  uint64_t hash = 0;
  for (const auto value : values) hash = mix(hash + 1, static_cast<uint64_t>(value));
  return hash;
}

constexpr uint64_t hash_text(std::string_view text) {
  uint64_t hash = 0;
  for (const char character : text) hash = mix(hash + 1, static_cast<unsigned char>(character));
  return hash;
}

}  // namespace aiv
