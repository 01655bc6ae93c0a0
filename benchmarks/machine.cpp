// Lower bounds for every library: a flag's round trip between two cores, a copy, and a copy of what the other
// core wrote.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
constexpr int kSamples = 101;

alignas(128) std::atomic<long> request_count;
alignas(128) std::atomic<long> response_count;
alignas(128) std::vector<char> source, target;

// Has the other core write all of `source`.
void request_write() {
  const long request = request_count.load(std::memory_order_relaxed) + 1;
  request_count.store(request, std::memory_order_release);
  while (response_count.load(std::memory_order_acquire) != request) {
  }
}

void serve_requests(std::stop_token stop) {
  for (long done = 0; !stop.stop_requested();) {
    if (request_count.load(std::memory_order_acquire) == done) continue;
    std::fill(source.begin(), source.end(), static_cast<char>(done));
    response_count.store(++done, std::memory_order_release);
  }
}

double measure_median_us(auto prepare, auto timed) {
  std::vector<double> samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    prepare();
    const Clock::time_point start = Clock::now();
    timed();
    samples.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
  }
  std::ranges::sort(samples);
  return samples[kSamples / 2];
}

}  // namespace

int main() {
  const std::jthread peer_thread(serve_requests);
  const auto nothing = [] {};
  const auto copy = [] { std::memcpy(target.data(), source.data(), source.size()); };
  constexpr int kTrips = 1000;
  const double trips = measure_median_us(nothing, [] {
    for (int trip = 0; trip < kTrips; ++trip) request_write();
  });
  std::printf("A flag's round trip: %.2f µs\n", trips / kTrips);
  for (const size_t kib : {64, 1024, 32768}) {
    source.resize(kib << 10);
    target.resize(kib << 10);
    const double local = measure_median_us(nothing, copy);
    std::printf("A copy of %zu KiB: %.1f µs, or %.1f µs when the other core has just written them\n", kib,
                local, measure_median_us(request_write, copy));
  }
}
