#include "launcher/binary_file.h"

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "support/error.h"
#include "support/units.h"

namespace aiv {

std::string get_binary_path(const std::string& home, const std::string& binary) {
  return std::filesystem::path(home) / "lib64" / binary;
}

std::string resolve_path(const std::string& path) {
  std::error_code error;
  std::string real = std::filesystem::canonical(path, error);
  if (error)
    throw_runtime(hccl::Result::NotFound, "cannot find the kernel file ", path, ": ", error.message());
  return real;
}

std::string read_binary(const std::string& path) {
  const auto reject = [&](const auto&... reason) {
    throw_runtime(hccl::Result::OpenFileFailure, "cannot read the kernel file ", path, ": ", reason...);
  };
  const std::string real = resolve_path(path);
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(real, error);
  if (error) reject("it is not a regular file");
  if (size == 0 || size >= 100 * MiB) reject("it holds ", size, " bytes, not from 1 byte to under 100 MiB");
  std::ifstream file(real, std::ios::binary);
  if (!file) reject(std::strerror(errno));
  std::string contents(size, '\0');
  if (!file.read(contents.data(), size)) reject("it ended after ", file.gcount(), " of ", size, " bytes");
  return contents;
}

}  // namespace aiv
