// Runs reductions for the tests, over pipes so that an emulator can run it.
//
// With no argument it lists the instruction sets of this CPU. Given one, it answers requests until the input
// ends: a Request and its sources go in, and the result comes out.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string_view>

#include "reduction/reduction.h"
#include "reduction/routines.h"
#include "support/units.h"

namespace {

using namespace aiv::reduction;

struct Request {
  int64_t type, op, order, source_count, count;
  int64_t is_average;              // Ignores `op` and `order`.
  int64_t output_index;            // The source that is also the output, unless -1.
  int64_t slack_bytes;             // Between each buffer's end and the next page, so this sets the alignment.
  int64_t non_default_float_mode;  // Whether the thread flushes subnormals and rounds upwards.
};

void expect(bool condition, const char* description) {
  if (condition) return;
  std::fprintf(stderr, "driver: expected %s\n", description);
  std::exit(1);
}

// Catches a read past its slack, and any write outside it.
class GuardedBuffer {
 public:
  GuardedBuffer(size_t bytes, size_t slack_bytes)
      : bytes_(bytes), span_(aiv::round_up(bytes + slack_bytes + 1, kPageBytes)) {
    void* pages = mmap(nullptr, span_ + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(pages != MAP_FAILED && mprotect(pages, span_, PROT_READ | PROT_WRITE) == 0, "memory");
    start_ = static_cast<std::byte*>(pages);
    data_ = start_ + span_ - slack_bytes - bytes;
    std::fill_n(start_, span_, kFiller);
  }
  ~GuardedBuffer() {
    const auto is_filler = [](std::byte value) { return value == kFiller; };
    expect(std::all_of(start_, data_, is_filler) && std::all_of(data_ + bytes_, start_ + span_, is_filler),
           "no write outside a buffer");
    munmap(start_, span_ + kPageBytes);
  }
  GuardedBuffer(const GuardedBuffer&) = delete;

  std::byte* data() const { return data_; }

 private:
  static constexpr std::byte kFiller{0xA5};
  static inline const size_t kPageBytes = getpagesize();

  size_t bytes_, span_;
  std::byte *start_, *data_;
};

void enter_non_default_float_mode() {
#ifdef __x86_64__
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#else
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
  std::fesetround(FE_UPWARD);
}

bool flushes_subnormals() {
  volatile float smallest = 0x1p-149f;
  return smallest + smallest == 0;
}

void handle_request(const Request& request) {
  const auto type = static_cast<hccl::DataType>(request.type);
  const size_t bytes = request.count * aiv::element_bytes(type);
  std::deque<GuardedBuffer> buffers;
  std::vector<const std::byte*> sources;
  for (int64_t i = 0; i < request.source_count; ++i) {
    std::byte* source = buffers.emplace_back(bytes, request.slack_bytes).data();
    expect(std::fread(source, 1, bytes, stdin) == bytes, "a whole source");
    sources.push_back(source);
  }
  std::byte* out = request.output_index >= 0 ? buffers[request.output_index].data()
                                             : buffers.emplace_back(bytes, request.slack_bytes).data();

  if (request.non_default_float_mode) enter_non_default_float_mode();
  if (request.is_average) {
    average(out, sources, request.count, type);
  } else {
    reduce(out, sources, request.count, type, hccl::ReduceOp(request.op), Order(request.order));
  }
  expect(flushes_subnormals() == (request.non_default_float_mode != 0), "the float mode to be restored");
  std::fesetenv(FE_DFL_ENV);

  std::fwrite(out, 1, bytes, stdout);
}

}  // namespace

int main(int argc, char** argv) {
  for (const Routines* routines : list_supported_routines()) {
    if (argc == 1) {
      std::printf("%s%s\n", routines->instruction_set, routines == active_routines ? " default" : "");
    } else if (std::string_view(argv[1]) == routines->instruction_set) {
      active_routines = routines;
      for (Request request; std::fread(&request, sizeof request, 1, stdin) == 1;) {
        handle_request(request);
        std::fflush(stdout);
      }
    }
  }
}
