#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace aiv::mock {

// A kernel's parameters, from records 16 and 17 of its `.ascend.meta.<name>` section.
struct ParameterMetadata {
  struct Parameter {
    uint32_t offset, bytes;
  };

  std::optional<uint32_t> count;  // None if the file has no such metadata.
  std::map<uint32_t, Parameter> by_ordinal;
};

// The functions that a host library exports, by name, read without loading it.
//
// Rejects a file that is truncated or for another machine. dlopen would map it unchecked and raise SIGBUS.
std::map<std::string, ParameterMetadata> read_kernels(const std::string& path);

}  // namespace aiv::mock
