// Uses the mock from racing threads, then passes it invalid arguments. Usage: stress KERNEL_FILE ROUNDS
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "acl/functions.h"
#include "mock_acl/control.h"

namespace {

const char* kernel_file;

void check(bool condition, const char* what) {
  if (condition) return;
  const char* message = aclGetRecentErrMsg();
  fprintf(stderr, "failed: %s\n%s\n", what, message ? message : "");
  abort();
}

#define OK(call) check((call) == ACL_SUCCESS, #call)

struct Fixture {
  explicit Fixture(int device) {
    OK(aclrtSetDevice(device));
    OK(aclrtCreateStream(&stream));
    OK(aclrtBinaryLoadFromFile(kernel_file, nullptr, &binary));
    OK(aclrtBinaryGetFunction(binary, "append", &append));
    OK(aclrtBinaryGetFunction(binary, "never_end", &never_end));
  }

  aclError launch(aclrtFuncHandle function, void* log = nullptr, uint64_t value = 0) const {
    constexpr uint32_t kBlocks = 20;  // In strict mode, two such kernels run at a time.
    uint64_t args[] = {reinterpret_cast<uint64_t>(log), value};
    return aclrtLaunchKernelWithHostArgs(function, kBlocks, stream, nullptr, args, sizeof args, nullptr, 0);
  }

  void *stream, *binary, *append, *never_end;
};

// Every function gets live, destroyed and invalid handles, extreme sizes and structs of random bytes. Other
// pointers are null or point to a real buffer, since no runtime can check those.
class Fuzzer {
 public:
  Fuzzer() { mprotect(buffer_ + kBufferBytes, kBufferBytes, PROT_NONE); }

  void run(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      if (round % 20 == 0) recreate_handles();
#define CALL(result, name, parameters) call(name);
      ACL_REQUIRED_FUNCTIONS(CALL)
      ACL_OPTIONAL_FUNCTIONS(CALL)
    }
  }

 private:
  static constexpr size_t kBufferBytes = 1 << 16;

  void recreate_handles() {
    while (aclrtResetDevice(0) == ACL_SUCCESS) continue;
    const Fixture fixture(0);
    void *block, *context, *event;
    OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    OK(aclrtMalloc(&block, 4096, ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtGetCurrentContext(&context));
    OK(aclrtIpcMemGetExportKey(block, 4096, key_, sizeof key_, random_() % 2));
    handles_ = {fixture.stream, fixture.stream, fixture.binary, fixture.append, block,
                context,        event,          nullptr,        stale_};
    stale_ = handles_[random_() % 7];
  }

  uint64_t pick_number() {
    constexpr uint64_t kEdges[] = {0, 0, 1, 1, 2, 8, 16, 65, 4096, 1 << 16, 1ull << 40, 1ull << 63, ~0ull};
    return random_() % 8 ? kEdges[random_() % std::size(kEdges)] : random_();
  }

  template <typename T>
  T pick_argument() {
    if constexpr (!std::is_pointer_v<T>) {
      return static_cast<T>(pick_number());
    } else if constexpr (std::is_same_v<T, aclrtHostFunc>) {
      return random_() % 8 ? nullptr : +[](void*) {};
    } else if constexpr (std::is_void_v<std::remove_pointer_t<T>>) {
      return random_() % 4 ? handles_[random_() % handles_.size()] : reinterpret_cast<void*>(random_());
    } else if constexpr (std::is_same_v<T, const char*>) {
      const char* texts[] = {nullptr, "", "append", key_, kernel_file};
      return copy_with_padding(texts[random_() % std::size(texts)]);
    } else {
      return random_() % 4 ? reinterpret_cast<T>(buffer_) : nullptr;
    }
  }

  // Readable bytes follow the copy, for the call that takes a string with a length.
  const char* copy_with_padding(const char* text) {
    return text ? strcpy(buffer_ + kBufferBytes / 2, text) : text;
  }

  template <typename Result, typename... Parameters>
  void call(Result (*function)(Parameters...)) {
    auto* words = reinterpret_cast<uint64_t*>(buffer_);
    for (int index = 0; index < 64; ++index) words[index] = pick_number();
    if (random_() % 2) words[0] = reinterpret_cast<uint64_t>(&words[4]);  // The array of a config struct.
    std::tuple arguments{pick_argument<Parameters>()...};
    if constexpr (std::is_same_v<decltype(function), decltype(&aclrtLaunchKernelWithHostArgs)>) {
      words[0] = reinterpret_cast<uint64_t>(&words[4]);
      std::get<4>(arguments) = &words[8];
    }
    std::apply(function, arguments);
  }

  std::mt19937_64 random_{1};
  std::vector<void*> handles_;
  void* stale_ = nullptr;
  char key_[ACL_IPC_KEY_SIZE];
  char* const buffer_ = static_cast<char*>(
      mmap(nullptr, 2 * kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

template <typename Work>
void run_on_four_threads(Work work) {
  std::vector<std::thread> threads;
  for (int index = 0; index < 4; ++index) threads.emplace_back(work, index);
  for (std::thread& thread : threads) thread.join();
}

void share_one_stream(int rounds) {
  const Fixture fixture(1);
  void* log;
  OK(aclrtMalloc(&log, 8 * (4 * rounds + 1), ACL_MEM_MALLOC_HUGE_FIRST));
  run_on_four_threads([&](int index) {
    OK(aclrtSetDevice(1));
    for (int round = 0; round < rounds; ++round) {
      aclrtStreamStatus status;
      OK(fixture.launch(fixture.append, log));
      if (index == 0) OK(aclrtSynchronizeStream(fixture.stream));
      if (index == 1) OK(aclrtStreamQuery(fixture.stream, &status));
      if (index == 2 && round % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(8));
    }
  });
  OK(aclrtSynchronizeStream(fixture.stream));
  uint64_t count;
  OK(aclrtMemcpy(&count, 8, log, 8, ACL_MEMCPY_DEVICE_TO_HOST));
  check(count == 4u * rounds, "every launch ran once");
}

// Each thread alternates its kernels between two streams, ordered only by one event. Meanwhile all threads
// record and query another event, which they share.
void order_streams_with_events(int rounds) {
  aclrtEvent shared;
  OK(aclrtSetDevice(4));
  OK(aclrtCreateEventExWithFlag(&shared, ACL_EVENT_SYNC));
  run_on_four_threads([&](int index) {
    const Fixture fixtures[] = {Fixture(4), Fixture(4)};
    void *log, *event, *graph;
    OK(aclrtMalloc(&log, 8 * (2 * rounds + 3), ACL_MEM_MALLOC_HUGE_FIRST));
    OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
    const auto launch_on_both = [&] {
      for (int side = 0; side < 2; ++side) {
        OK(fixtures[side].launch(fixtures[side].append, log, side));
        OK(aclrtRecordEvent(event, fixtures[side].stream));
        OK(aclrtStreamWaitEvent(fixtures[1 - side].stream, event));
      }
    };
    for (int round = 0; round < rounds; ++round) {
      aclrtEventRecordedStatus status;
      launch_on_both();
      OK(aclrtRecordEvent(shared, fixtures[0].stream));
      OK(aclrtStreamWaitEvent(fixtures[1].stream, shared));
      if (index == 0) OK(aclrtSynchronizeEventWithTimeout(shared, -1));
      if (index == 1) OK(aclrtQueryEventStatus(shared, &status));
      if (index == 2) OK(aclrtSynchronizeStream(fixtures[1].stream));
    }
    OK(aclmdlRICaptureBegin(fixtures[0].stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
    launch_on_both();
    OK(aclmdlRICaptureEnd(fixtures[0].stream, &graph));
    OK(aclmdlRIExecuteAsync(graph, fixtures[0].stream));
    OK(aclrtDestroyEvent(event));
    for (const Fixture& fixture : fixtures) OK(aclrtDestroyStream(fixture.stream));

    std::vector<uint64_t> words(2 * rounds + 3);
    OK(aclrtMemcpy(words.data(), 8 * words.size(), log, 8 * words.size(), ACL_MEMCPY_DEVICE_TO_HOST));
    check(words[0] == words.size() - 1, "every launch ran once");
    for (size_t entry = 1; entry < words.size(); ++entry)
      check(words[entry] == (entry - 1) % 2, "the streams alternate");
  });
  OK(aclrtDestroyEvent(shared));
}

void create_and_destroy(int rounds) {
  run_on_four_threads([&](int index) {
    for (int round = 0; round < rounds; ++round) {
      const int device = 2 + index % 2;
      const Fixture fixture(device);
      uint64_t recording;
      void *log, *graph;
      char key[ACL_IPC_KEY_SIZE];
      OK(aclmockRecord(&recording));
      OK(aclrtMalloc(&log, 4096, ACL_MEM_MALLOC_HUGE_FIRST));
      OK(aclrtIpcMemGetExportKey(log, 4096, key, sizeof key, 1));
      void* imported;
      OK(aclrtIpcMemImportByKey(&imported, key, 0));
      OK(aclmdlRICaptureBegin(fixture.stream, ACL_MODEL_RI_CAPTURE_MODE_RELAXED));
      OK(fixture.launch(fixture.append, imported));
      OK(aclmdlRICaptureEnd(fixture.stream, &graph));
      OK(aclmdlRIExecuteAsync(graph, fixture.stream));
      OK(aclrtSynchronizeStream(fixture.stream));
      OK(fixture.launch(fixture.never_end));
      aclrtEvent event;
      OK(aclrtCreateEventExWithFlag(&event, ACL_EVENT_SYNC));
      OK(aclrtRecordEvent(event, fixture.stream));
      aclrtContext context;
      OK(aclrtGetCurrentContext(&context));
      std::thread aborter([&] {
        OK(aclrtSetCurrentContext(context));
        OK(aclrtStreamAbort(fixture.stream));
      });
      const aclError waited =
          round % 2 ? aclrtSynchronizeStream(fixture.stream) : aclrtSynchronizeEventWithTimeout(event, -1);
      check(waited == ACL_SUCCESS || waited == ACL_ERROR_RT_STREAM_ABORT, "the wait ends by the abort");
      aborter.join();
      OK(aclrtDestroyEvent(event));
      OK(aclmdlRIDestroy(graph));
      OK(aclrtIpcMemClose(key));
      OK(aclrtFree(log));
      OK(aclrtDestroyStream(fixture.stream));
      OK(aclrtBinaryUnLoad(fixture.binary));
      OK(aclrtResetDevice(device));
      aclmockStop(recording);
    }
  });
}

}  // namespace

int main(int argc, char** argv) {
  check(argc == 3, "usage: stress KERNEL_FILE ROUNDS");
  kernel_file = argv[1];
  const int rounds = atoi(argv[2]);
  create_and_destroy(rounds / 40);
  aclmockResources left, none{};
  OK(aclmockGetResources(&left));
  check(memcmp(&left, &none, sizeof left) == 0 && aclmockGetEventCount() == 0, "no resource has leaked");
  share_one_stream(rounds);
  order_streams_with_events(rounds / 10);

  Fuzzer().run(rounds);
  uint64_t recording;
  OK(aclmockRecord(&recording));
  Fuzzer().run(rounds / 10);
  puts("survived");
}
