// Finds and reads the files that hold the kernels.
#pragma once

#include <string>

namespace aiv {

std::string get_binary_path(const std::string& home, const std::string& binary);

// Resolves links. Throws HCCL_E_NOT_FOUND, naming `path`, if nothing is there.
std::string resolve_path(const std::string& path);

// The contents of a regular file of at least 1 byte and under 100 MiB.
std::string read_binary(const std::string& path);

}  // namespace aiv
