// The offset search under the compiler's budget, on random buffers that make it spend all of it.
#include "growth.h"
#include "packing/problem.h"
#include "storage/plan_storage.h"

namespace tx::micro {
namespace {

// A lifetime is at most `longest` moments. There are as many moments as buffers.
void pack(benchmark::State& state, int64_t longest) {
  const int64_t count = state.range(0);
  packing::Random random;
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random.next() * static_cast<double>(bound)); };
  std::vector<packing::Request> requests;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t lower = below(count);
    requests.push_back({lower, lower + 1 + below(std::min(longest, count)), 64 * (1 + below(1000)), 64});
  }
  packing::Packing packing;
  for (auto _ : state) packing = storage::pack_temporaries(requests);
  state.counters["over_bound"] = static_cast<double>(packing.height) / static_cast<double>(packing.lower_bound);
  report_growth(state);
}

BENCHMARK_CAPTURE(pack, short_lives, 50)->Apply(at_three_sizes);
BENCHMARK_CAPTURE(pack, long_lives, INT64_MAX)->Apply(at_three_sizes);

}  // namespace
}  // namespace tx::micro
