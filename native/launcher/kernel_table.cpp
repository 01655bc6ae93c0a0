#include "launcher/kernel_table.h"

#include <algorithm>

namespace aiv {
namespace {

constexpr size_t kCommands =
    static_cast<size_t>(std::ranges::max(kKernels, {}, &Kernel::command).command) + 1;
constexpr size_t kArgsTypes = static_cast<size_t>(hccl::ArgsType::Default);
constexpr size_t kDataTypes = std::size(hccl::kElementBytes);

// One more than each kernel's index in the table; zero where there is none.
struct KernelIndices {
  uint8_t of[kCommands][kArgsTypes][kDataTypes] = {};
};

constexpr KernelIndices kKernelIndices = [] {
  KernelIndices indices;
  uint8_t index = 0;
  for (const Kernel& kernel : kKernels) {
    if (kernel.command == hccl::kSyncCommand) break;
    indices.of[static_cast<size_t>(kernel.command)][static_cast<size_t>(kernel.args_type)]
              [static_cast<size_t>(kernel.type)] = ++index;
  }
  return indices;
}();

}  // namespace

const Kernel* find_kernel(hccl::Command command, hccl::DataType type, hccl::ArgsType args_type) noexcept {
  const auto plane = static_cast<size_t>(command), row = static_cast<size_t>(args_type),
             column = static_cast<size_t>(type);
  if (plane >= kCommands || row >= kArgsTypes || column >= kDataTypes) return nullptr;
  const uint8_t index = kKernelIndices.of[plane][row][column];
  return index ? &kKernels[index - 1] : nullptr;
}

const Kernel* find_kernel(std::string_view name) noexcept {
  const Kernel* found = std::ranges::find(kKernels, name, &Kernel::name);
  return found == std::end(kKernels) ? nullptr : found;
}

}  // namespace aiv
