// Allocation, copies and sharing between processes.
#include <unistd.h>

#include "mock_acl/api/entry.h"
#include "mock_acl/execution/graph.h"
#include "mock_acl/memory/transfer.h"

using namespace aiv::mock;

namespace {

void require_size(size_t size) {
  constexpr size_t kPaddingBytes = 64;  // The real runtime adds up to this much, and rejects an overflow.
  if (size == 0 || size > SIZE_MAX - kPaddingBytes)
    throw_acl_error(ACL_ERROR_INVALID_PARAM, "invalid size ", size);
}

uint64_t choose_page_bytes(size_t size, aclrtMemMallocPolicy policy) {
  switch (policy) {
    case ACL_MEM_MALLOC_NORMAL_ONLY:
    case ACL_MEM_MALLOC_NORMAL_ONLY_P2P:
      return kNormalPageBytes;
    case ACL_MEM_MALLOC_HUGE_ONLY:
    case ACL_MEM_MALLOC_HUGE_ONLY_P2P:
    case ACL_MEM_MALLOC_HUGE1G_ONLY:
    case ACL_MEM_MALLOC_HUGE1G_ONLY_P2P:
      return kHugePageBytes;
    default:
      return size > aiv::MiB ? kHugePageBytes : kNormalPageBytes;
  }
}

struct CopyOperands {
  Operand to, from;
};

CopyOperands check_copy(void* dst, size_t capacity, const void* src, size_t count, aclrtMemcpyKind kind) {
  require(dst, "dst");
  require(src, "src");
  if (kind > ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE)
    throw_acl_error(ACL_ERROR_INVALID_PARAM, "unknown kind ", kind);
  if (count > capacity) throw_acl_error(kBadValue, "count ", count, " exceeds destMax ", capacity);
  current_context();
  CopyOperands operands{{get_address(dst), count, true, "dst"}, {get_address(src), count, false, "src"}};
  const bool between_devices =
      operands.to.on_device() && operands.from.on_device() && kind != ACL_MEMCPY_DEFAULT;
  if (hardware().strict && (operands.to.is_imported() || operands.from.is_imported()) && !between_devices) {
    throw_acl_error(kBadValue,
                    "only kernels and explicit device-to-device copies can access imported memory");
  }
  return operands;
}

std::string read_key(const char* key) {
  require(key, "key");
  const size_t length = strnlen(key, ACL_IPC_KEY_SIZE);
  if (length == 0 || length == ACL_IPC_KEY_SIZE) throw_acl_error(kBadValue, "a key has 1 to 64 characters");
  return {key, length};
}

std::span<const int32_t> read_pids(const int32_t* pids, size_t count) {
  if (count == 0 || count > ACL_IPC_PIDS_PER_CALL) {
    throw_acl_error(kBadValue, "one call takes 1 to ", ACL_IPC_PIDS_PER_CALL, " pids, not ", count);
  }
  require_readable(pids, count, sizeof *pids, "pid");
  return {pids, count};
}

}  // namespace

aclError aclrtMalloc(void** devPtr, size_t size, aclrtMemMallocPolicy policy) {
  return handle_call(__func__, std::tuple{devPtr, size, policy}, [=] {
    require(devPtr, "devPtr");
    require_size(size);
    const int32_t device = current_context().device;
    *devPtr = reinterpret_cast<void*>(
        address_space().allocate_device(size, choose_page_bytes(size, policy), device));
  });
}

aclError aclrtFree(void* devPtr) {
  return handle_call(__func__, std::tuple{devPtr}, [=] {
    require(devPtr, "devPtr");
    if (address_space().free_device(get_address(devPtr))) release_stale_mappings();
  });
}

aclError aclrtMallocHost(void** hostPtr, size_t size) {
  return handle_call(__func__, std::tuple{hostPtr, size}, [=] {
    require(hostPtr, "hostPtr");
    require_size(size);
    *hostPtr = reinterpret_cast<void*>(address_space().allocate_host(size, current_context().device));
  });
}

aclError aclrtFreeHost(void* hostPtr) {
  return handle_call(__func__, std::tuple{hostPtr}, [=] {
    require(hostPtr, "hostPtr");
    address_space().free_host(get_address(hostPtr));
  });
}

aclError aclrtMemcpy(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind) {
  return handle_call(__func__, std::tuple{dst, destMax, src, count, kind}, [=] {
    if (count == 0) return;
    const auto [to, from] = check_copy(dst, destMax, src, count, kind);
    require_no_capture(current_context());
    to.copy_from(from);
  });
}

aclError aclrtMemcpyAsync(void* dst, size_t destMax, const void* src, size_t count, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  return handle_call(__func__, std::tuple{dst, destMax, src, count, kind, stream}, [=] {
    if (count == 0) return;
    const auto [to, from] = check_copy(dst, destMax, src, count, kind);
    Stream& target = get_own_stream(stream);
    if (!to.on_device() && !from.on_device()) {
      throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "a copy from host to host cannot be queued");
    }
    target.context().require_running();
    if (to.is_unpinned_host() || from.is_unpinned_host()) {
      if (target.capturing())
        throw_acl_error(kBadValue, "a graph can copy only from and to pinned host memory");
      target.synchronize(Stream::kNoLimit);
      require_no_capture(target.context(), ACL_ERROR_RT_CAPTURE_MODE_BLOCK_ASYNC);
      return to.copy_from(from);
    }
    target.submit([=](Task& task) {
      task.kind = Task::Kind::Copy;
      task.copy = {get_address(dst), get_address(src), count};
    });
  });
}

aclError aclrtMemset(void* devPtr, size_t maxCount, int32_t value, size_t count) {
  return handle_call(__func__, std::tuple{devPtr, maxCount, value, count}, [=] {
    if (count == 0) return;
    require(devPtr, "devPtr");
    require_no_capture(current_context());
    if (count > maxCount) throw_acl_error(kBadValue, "count ", count, " exceeds maxCount ", maxCount);
    Operand(get_address(devPtr), count, true, "devPtr").fill(static_cast<uint8_t>(value));
  });
}

aclError aclrtPointerGetAttributes(const void* ptr, aclrtPtrAttributes* attributes) {
  return handle_call(__func__, std::tuple{ptr, attributes}, [=] {
    require(ptr, "ptr");
    require(attributes, "attributes");
    *attributes = {{0, ACL_MEM_LOCATION_TYPE_UNREGISTERED}, 0, {}};
    if (const std::optional<Region> region = address_space().find(get_address(ptr))) {
      const bool on_host = region->kind == Region::Kind::PinnedHost;
      attributes->location.id = region->device;
      attributes->location.type = on_host ? ACL_MEM_LOCATION_TYPE_HOST : ACL_MEM_LOCATION_TYPE_DEVICE;
      attributes->pageSize = region->page_bytes;
    }
  });
}

aclError aclrtDeviceGetBareTgid(int32_t* pid) {
  return handle_call(__func__, std::tuple{pid}, [=] {
    require(pid, "pid");
    *pid = getpid();
  });
}

aclError aclrtIpcMemGetExportKey(void* devPtr, size_t size, char* key, size_t len, uint64_t flags) {
  return handle_call(__func__, std::tuple{devPtr, size, key, len, flags}, [=] {
    require(devPtr, "devPtr");
    require(key, "key");
    if (size == 0) throw_acl_error(kBadValue, "size is 0");
    if (len < ACL_IPC_KEY_SIZE)
      throw_acl_error(kBadValue, "a key needs ", ACL_IPC_KEY_SIZE, " bytes, not ", len);
    if (flags > 1) throw_acl_error(kBadValue, "flags must be 0 or 1, not ", flags);
    const std::string text =
        address_space().export_range(get_address(devPtr), size, flags == 1, current_context().placement());
    std::memcpy(key, text.c_str(), text.size() + 1);
  });
}

aclError aclrtIpcMemSetImportPid(const char* key, int32_t* pid, size_t num) {
  return handle_call(__func__, std::tuple{key, as_recorded_array(pid, num), num}, [=] {
    require(pid, "pid");
    const std::string text = read_key(key);
    const std::span<const int32_t> pids = read_pids(pid, num);
    current_context();
    address_space().allow_importers(text, pids, AllowedImporter::kSameServer);
  });
}

aclError aclrtIpcMemImportPidInterServer(const char* key, aclrtServerPid* serverPids, size_t num) {
  return handle_call(__func__, std::tuple{key, as_recorded_array(serverPids, num), num}, [=] {
    require(key, "key", kBadValue);
    require(serverPids, "serverPids", kBadValue);
    if (num == 0) throw_acl_error(kBadValue, "num is 0");
    if (!hardware().is_910_93)
      throw_acl_error(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "910B servers cannot share memory");
    require_readable(serverPids, num, sizeof *serverPids, "serverPids");
    for (const aclrtServerPid& entry : std::span(serverPids, num)) {
      require(entry.pid, "an entry's pid", kBadValue);
      address_space().allow_importers(read_key(key), read_pids(entry.pid, entry.num), entry.sdid);
    }
  });
}

aclError aclrtIpcMemImportByKey(void** devPtr, const char* key, uint64_t flags) {
  return handle_call(__func__, std::tuple{devPtr, key, flags}, [=] {
    require(devPtr, "devPtr");
    const std::string text = read_key(key);
    if (flags > 1) throw_acl_error(kBadValue, "flags must be 0 or 1, not ", flags);
    const Context& context = current_context();
    *devPtr = reinterpret_cast<void*>(
        address_space().import(text, context.device, context.placement(), flags == 1));
  });
}

aclError aclrtIpcMemClose(const char* key) {
  return handle_call(__func__, std::tuple{key}, [=] {
    const std::string text = read_key(key);
    current_context();
    address_space().close(text);
    release_stale_mappings();
  });
}
