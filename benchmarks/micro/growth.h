// Runs a benchmark at three sizes, and shows how its time grows.
#pragma once

#include <benchmark/benchmark.h>

#include <cmath>

namespace tx::micro {

inline void at_three_sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->RangeMultiplier(10)->Range(1'000, 100'000)->Unit(benchmark::kMillisecond);
}

// The time over n log2 n, which is level where growth is n log n.
inline void report_growth(benchmark::State& state) {
  const double n = static_cast<double>(state.range(0));
  state.counters["per_n_log_n"] = {n * std::log2(n),
                                   benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

}  // namespace tx::micro
