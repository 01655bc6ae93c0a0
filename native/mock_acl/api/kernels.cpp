// Kernel files and launches.
#include "mock_acl/api/entry.h"
#include "mock_acl/execution/stream.h"

using namespace aiv::mock;

namespace {

// Longer arrays are checked for readability with system calls, since their length may be invalid.
constexpr uint32_t kMaxUncheckedArgsBytes = 6208;
constexpr size_t kMaxUncheckedAttributes = 16;

void check_load_options(const aclrtBinaryLoadOptions& options) {
  require(options.options, "the option array", kBadValue);
  require_readable(options.options, options.numOpt, sizeof *options.options, "the option array");
  for (const auto& [type, value] : std::span(options.options, options.numOpt)) {
    const bool valid = type == ACL_RT_BINARY_LOAD_OPT_LAZY_LOAD
                           ? value.isLazyLoad <= 1
                           : type == ACL_RT_BINARY_LOAD_OPT_CPU_KERNEL_MODE;
    if (!valid) throw_acl_error(kBadValue, "invalid load option ", type, " with value ", value.rsv[0]);
  }
}

void check_placeholders(const aclrtPlaceHolderInfo* placeholders, size_t count, uint32_t args_bytes) {
  require(placeholders, "placeHolderArray", kBadValue);
  require_readable(placeholders, count, sizeof *placeholders, "placeHolderArray");
  for (const auto [address_offset, data_offset] : std::span(placeholders, count)) {
    if (!fits(address_offset, sizeof(void*), args_bytes) || data_offset >= args_bytes) {
      throw_acl_error(kBadValue, "a placeholder lies outside the ", args_bytes, " bytes of arguments");
    }
  }
}

// The member of the union that the id names.
inline uint64_t get_attribute_value(const aclrtLaunchKernelAttr& attribute) {
  switch (attribute.id) {
    case ACL_RT_LAUNCH_KERNEL_ATTR_SCHEM_MODE:
    case ACL_RT_LAUNCH_KERNEL_ATTR_BLOCK_TASK_PREFETCH:
    case ACL_RT_LAUNCH_KERNEL_ATTR_DATA_DUMP:
    case ACL_RT_LAUNCH_KERNEL_ATTR_ENABLE_PROFILING:
      if (attribute.value.schemMode > 1) [[unlikely]]
        throw_acl_error(kBadValue, "launch attribute ", attribute.id, " must be 0 or 1");
      return attribute.value.schemMode;
    case ACL_RT_LAUNCH_KERNEL_ATTR_DYN_UBUF_SIZE:
    case ACL_RT_LAUNCH_KERNEL_ATTR_ENGINE_TYPE:
    case ACL_RT_LAUNCH_KERNEL_ATTR_BLOCKDIM_OFFSET:
      return attribute.value.rsv[0];
    case ACL_RT_LAUNCH_KERNEL_ATTR_TIMEOUT:
      return attribute.value.timeout;
    case ACL_RT_LAUNCH_KERNEL_ATTR_TIMEOUT_US:
      return uint64_t{attribute.value.timeoutUs.timeoutHigh} << 32 | attribute.value.timeoutUs.timeoutLow;
  }
  throw_acl_error(kBadValue, "unknown launch attribute ", attribute.id);
}

inline std::span<const aclrtLaunchKernelAttr> get_attributes(const aclrtLaunchKernelCfg* config) {
  if (!config) return {};
  require(config->attrs, "the attribute array", kBadValue);
  if (config->numAttrs > kMaxUncheckedAttributes) [[unlikely]]
    require_readable(config->attrs, config->numAttrs, sizeof *config->attrs, "the attribute array");
  return {config->attrs, config->numAttrs};
}

// Checks every attribute. Without a timeout among them, a kernel gets the longest finite one.
inline uint64_t get_timeout_us(std::span<const aclrtLaunchKernelAttr> attributes) {
  uint64_t timeout_us = UINT64_MAX;
  bool in_seconds = false, in_microseconds = false;
  for (const aclrtLaunchKernelAttr& attribute : attributes) {
    const uint64_t value = get_attribute_value(attribute);
    if (attribute.id == ACL_RT_LAUNCH_KERNEL_ATTR_TIMEOUT) {
      in_seconds = true;
      timeout_us = value * 1'000'000;
    } else if (attribute.id == ACL_RT_LAUNCH_KERNEL_ATTR_TIMEOUT_US) {
      in_microseconds = true;
      timeout_us = value;
    }
  }
  if (in_seconds && in_microseconds) [[unlikely]]
    throw_acl_error(kBadValue, "a launch takes a timeout in seconds or in microseconds, not both");
  return timeout_us;
}

[[gnu::cold]] void record_launch(Observer& observer, const char* kernel, uint32_t num_blocks,
                                 aclrtStream stream, std::span<const aclrtLaunchKernelAttr> attributes,
                                 std::string_view args) {
  const std::string pairs = format_json_array(attributes, [](const aclrtLaunchKernelAttr& attribute) {
    return aiv::concat('[', attribute.id, ',', get_attribute_value(attribute), ']');
  });
  observer.record(aiv::concat(R"({"kernel":)", format_json_string(kernel), R"(,"num_blocks":)", num_blocks,
                              R"(,"stream":)", get_address(stream), R"(,"captured":)", std::boolalpha,
                              last_task_was_captured, R"(,"attributes":)", pairs, R"(,"args":)",
                              format_json_string(args), "}"));
}

}  // namespace

aclError aclrtBinaryLoadFromFile(const char* binPath, aclrtBinaryLoadOptions* options,
                                 aclrtBinHandle* binHandle) {
  return handle_call(__func__, std::tuple{binPath, options, binHandle}, [=] {
    require(binPath, "binPath");
    require(binHandle, "binHandle");
    if (options) check_load_options(*options);
    *binHandle = load_binary(binPath);
  });
}

aclError aclrtBinaryGetFunction(aclrtBinHandle binHandle, const char* kernelName,
                                aclrtFuncHandle* funcHandle) {
  return handle_call(__func__, std::tuple{binHandle, kernelName, funcHandle}, [=] {
    require(binHandle, "binHandle");
    require(kernelName, "kernelName");
    require(funcHandle, "funcHandle");
    *funcHandle = nullptr;
    *funcHandle = get_function(binHandle, kernelName, current_context());
  });
}

aclError aclrtFunctionGetParamCount(const void* func, size_t* paramCount) {
  return handle_call(__func__, std::tuple{func, paramCount}, [=] {
    require(paramCount, "paramCount");
    *paramCount = *get_parameter_metadata(func).count;
  });
}

aclError aclrtFunctionGetParamInfo(const void* func, size_t paramIndex, size_t* paramOffset,
                                   size_t* paramSize) {
  return handle_call(__func__, std::tuple{func, paramIndex, paramOffset, paramSize}, [=] {
    if (!paramOffset) require(paramSize, "paramOffset is null, and paramSize");
    const ParameterMetadata metadata = get_parameter_metadata(func);
    const auto found = metadata.by_ordinal.find(static_cast<uint32_t>(paramIndex));
    if (paramIndex >= *metadata.count || found == metadata.by_ordinal.end())
      throw_acl_error(kBadValue, "paramIndex=", paramIndex, " is not among the ", *metadata.count,
                      " parameters");
    if (paramOffset) *paramOffset = found->second.offset;
    if (paramSize) *paramSize = found->second.bytes;
  });
}

aclError aclrtBinaryUnLoad(aclrtBinHandle binHandle) {
  return handle_call(__func__, std::tuple{binHandle}, [=] { unload_binary(binHandle, is_any_stream_busy); });
}

aclError aclrtLaunchKernelWithHostArgs(aclrtFuncHandle funcHandle, uint32_t numBlocks, aclrtStream stream,
                                       aclrtLaunchKernelCfg* cfg, void* hostArgs, size_t argsSize,
                                       aclrtPlaceHolderInfo* placeHolderArray, size_t placeHolderNum) {
  const std::tuple arguments{funcHandle, numBlocks, stream,           cfg,
                             hostArgs,   argsSize,  placeHolderArray, placeHolderNum};
  return handle_call(__func__, arguments, [=] {
    require(hostArgs, "hostArgs");
    const Function& function = table<Function>().at(funcHandle);
    if (stream) table<Stream>().at(stream);

    // CANN silently truncates both counts.
    const auto args_bytes = static_cast<uint32_t>(argsSize);
    const auto num_blocks = static_cast<uint16_t>(numBlocks);
    if (args_bytes == 0) throw_acl_error(kBadValue, "argsSize is 0");
    if (args_bytes > kMaxUncheckedArgsBytes) require_readable(hostArgs, args_bytes, 1, "hostArgs");
    if (placeHolderNum > 0) check_placeholders(placeHolderArray, placeHolderNum, args_bytes);
    if (numBlocks == 0) throw_acl_error(kBadValue, "numBlocks is 0");
    const std::span<const aclrtLaunchKernelAttr> attributes = get_attributes(cfg);
    const uint64_t timeout_us = get_timeout_us(attributes);

    Stream& target = get_own_stream(stream);
    const Context& context = target.context();
    if (function.binary->registered_in[context.device] != current_context_handle) {
      throw_acl_error(ACL_ERROR_RT_INVALID_HANDLE, "the binary of ", function.name,
                      " is not registered on device ", context.device, "; call aclrtBinaryGetFunction there");
    }
    context.require_running();

    target.submit([&](Task& task) {
      const size_t words = aiv::ceil_div(args_bytes, sizeof task.args[0]);
      if (task.args.size() < words) task.args.resize(words);
      std::memcpy(task.args.data(), hostArgs, args_bytes);
      task.placeholders.clear();
      if (placeHolderNum > 0) task.placeholders.assign(placeHolderArray, placeHolderArray + placeHolderNum);
      task.kind = Task::Kind::Launch;
      task.function = &function;
      task.function_handle = funcHandle;
      task.name = function.name;
      task.kernel = function.kernel;
      task.num_blocks = num_blocks;
      task.args_bytes = args_bytes;
      task.timeout_us = timeout_us;
    });
    if (Observer* observer = Observer::active()) [[unlikely]] {
      record_launch(*observer, function.name, num_blocks, stream, attributes,
                    {static_cast<const char*>(hostArgs), args_bytes});
    }
  });
}
