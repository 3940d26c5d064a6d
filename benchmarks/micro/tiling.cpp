// Tiling and untiling 64 MiB of float32 on one thread. `of_memcpy` is the speed as a fraction of memcpy's on the same
// buffers, each at its fastest.
#include "layout/tiling.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <ctime>
#include <memory>

namespace tx::micro {
namespace {

constexpr int64_t kSide = 4096;
constexpr int64_t kBytes = kSide * kSide * sizeof(float);

// As torch allocates it: aligned to a cache line, in ordinary pages.
std::unique_ptr<void, void (*)(void*)> touched_memory() {
  return {std::memset(std::aligned_alloc(64, kBytes), 1, kBytes), std::free};
}

// Of CPU time, so that a busy core slows neither side.
template <class Action>
double seconds(Action action) {
  const std::clock_t start = std::clock();
  action();
  benchmark::ClobberMemory();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

void measure(benchmark::State& state, const Layout& layout, decltype(&layout::Tiling::tile) move) {
  const layout::Tiling tiling({DType::Float32, {kSide, kSide}, shared(layout)}, {kSide, 1});
  const auto from = touched_memory(), to = touched_memory();
  double fastest = 1e9, fastest_memcpy = 1e9;
  for (auto _ : state) {
    fastest_memcpy = std::min(fastest_memcpy, seconds([&] { std::memcpy(to.get(), from.get(), kBytes); }));
    const double time = seconds([&] { (tiling.*move)(from.get(), to.get(), 0, tiling.parts()); });
    state.SetIterationTime(time);
    fastest = std::min(fastest, time);
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
  state.counters["of_memcpy"] = fastest_memcpy / fastest;
}

void tile(benchmark::State& state, const Layout& layout) { measure(state, layout, &layout::Tiling::tile); }
void untile(benchmark::State& state, const Layout& layout) { measure(state, layout, &layout::Tiling::untile); }

const Layout kTiles{.tile = {32, 32}};
const Layout kFaces{.grid = {2, 2}, .tile = {32, 32}, .faces = {16, 16}};

BENCHMARK_CAPTURE(tile, tiles, kTiles)->UseManualTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(untile, tiles, kTiles)->UseManualTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(tile, grid_and_faces, kFaces)->UseManualTime()->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(untile, grid_and_faces, kFaces)->UseManualTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tx::micro
