#include "mock_acl/control.h"

#include "mock_acl/api/entry.h"
#include "mock_acl/execution/event.h"
#include "mock_acl/execution/graph.h"

using namespace aiv::mock;

namespace {

constexpr uint32_t kMaxVectorCores = UINT16_MAX;
constexpr uint64_t kMaxTimeoutStepUs = 3600 * uint64_t{1'000'000};

void require_range(const char* name, uint64_t value, uint64_t lowest, uint64_t highest) {
  if (value < lowest || value > highest) {
    throw_acl_error(ACL_ERROR_INVALID_PARAM, name, " must be from ", lowest, " to ", highest, ", not ",
                    value);
  }
}

}  // namespace

int aclmockKernelsAddressHostMemory() { return !hardware().strict; }

aclError aclmockImitate(const char* device, uint32_t server, uint32_t vectorCores, uint64_t timeoutIntervalUs,
                        const int64_t* masterIds, size_t masterCount, int allVisible) {
  return catch_errors(__func__, [=] {
    require(device, "device");
    const std::string_view name = device;
    if (name != "910B" && name != "910_93") {
      throw_acl_error(ACL_ERROR_INVALID_PARAM, "device must be '910B' or '910_93', not '", name, "'");
    }
    require_range("server", server, 0, Hardware::kMaxServers - 1);
    require_range("vector_cores", vectorCores, 1, kMaxVectorCores);
    require_range("the timeout interval in us", timeoutIntervalUs, 0, kMaxTimeoutStepUs);
    require_range("the number of master ids", masterCount, 0, kMaxDevices);
    if (masterCount > 0) require(masterIds, "masterIds");

    Hardware& machine = hardware();
    machine.is_910_93 = name == "910_93";
    machine.shows_all_devices = allVisible != 0;
    machine.server = server;
    machine.vector_cores = vectorCores;
    machine.timeout_step_ns = timeoutIntervalUs ? timeoutIntervalUs * 1000 : Hardware::kDefaultTimeoutStepNs;
    for (size_t id = 0; id < kMaxDevices; ++id) machine.master_ids[id] = id < masterCount ? masterIds[id] : 0;
  });
}

aclError aclmockOverrideLink(uint32_t physicalId, uint32_t otherPhysicalId, int32_t link, int32_t* previous) {
  return catch_errors(__func__, [=] {
    require(previous, "previous");
    require_range("a physical id", std::max(physicalId, otherPhysicalId), 0, kMaxDevices - 1);
    if (Link{link} != Link::Default) require_range("link", link, 0, static_cast<uint64_t>(Link::HccsSwitch));
    *previous = static_cast<int32_t>(hardware().override_link(physicalId, otherPhysicalId, Link{link}));
  });
}

int aclmockForbidPeerReads(int forbidden) { return hardware().peer_reads_forbidden.exchange(forbidden != 0); }

aclError aclmockRecord(uint64_t* id) {
  return catch_errors(__func__, [=] {
    require(id, "id");
    *id = per_process<Observer>().start_recording();
  });
}

const char* aclmockReadRecording(uint64_t id) { return per_process<Observer>().read(id); }

aclError aclmockFail(const char* function, aclError code, const char* message, uint64_t after, uint64_t times,
                     uint64_t* id) {
  return catch_errors(__func__, [=] {
    require(function, "function");
    require(message, "message");
    require(id, "id");
    if (!get_declared_parameters(function) || function == std::string_view("aclGetRecentErrMsg")) {
      throw_acl_error(ACL_ERROR_INVALID_PARAM, "'", function,
                      "' is not an ACL function that the mock can fail");
    }
    if (code == ACL_SUCCESS) throw_acl_error(ACL_ERROR_INVALID_PARAM, "code 0 means success");
    *id = per_process<Observer>().start_injection({function, {code, message}, after, times});
  });
}

uint64_t aclmockFailedCount(uint64_t id) { return per_process<Observer>().injected_count(id); }

aclError aclmockBlockStream(aclrtStream stream, uint64_t* id) {
  return catch_errors(__func__, [=] {
    require(id, "id");
    *id = block_stream(get_stream(stream));
  });
}

void aclmockStop(uint64_t id) {
  per_process<Observer>().stop(id);
  unblock_stream(id);
}

aclError aclmockErrorCode(const char* name) {
  const std::string_view requested = name ? name : "";
#define MATCH(code, value) \
  if (requested == #code) return value;
  ACL_ERROR_CODES(MATCH)
#undef MATCH
  return -1;
}

aclError aclmockPrepareFork(void* const* allocations, size_t count) {
  return catch_errors(__func__, [=] {
    if (count == 0) return;
    require(allocations, "allocations");
    const auto creation_lock = table<Stream>().block_creation();
    std::vector<std::unique_lock<SpinLock>> paused;
    std::set<uint64_t> addresses_in_use;
    table<Stream>().for_each([&](Stream& stream) { paused.push_back(stream.pause(addresses_in_use)); });
    address_space().prepare_fork({allocations, count}, addresses_in_use);
  });
}

int aclmockRestoreSharing(void* allocation, size_t bytes) {
  bool is_shared = false;
  catch_errors(__func__,
               [&] { is_shared = address_space().restore_sharing(get_address(allocation), bytes); });
  return is_shared;
}

aclError aclmockGetResources(aclmockResources* resources) {
  return catch_errors(__func__, [=] {
    require(resources, "resources");
    const MemoryCounts memory = address_space().counts();
    uint64_t streams = 0;
    table<Stream>().for_each([&](const Stream& stream) { streams += stream.handle && !stream.is_default(); });
    *resources = {
        memory.allocations,           memory.host_allocations,    memory.exports, memory.imports, streams,
        table<Binary>().live_count(), table<Graph>().live_count()};
  });
}

uint64_t aclmockGetEventCount() { return table<Event>().live_count(); }
