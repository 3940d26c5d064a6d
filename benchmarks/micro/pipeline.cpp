// The compiler's stages, each on each shape of graph.
#include "lower/pipeline.h"

#include <utility>

#include "graphs.h"
#include "growth.h"
#include "storage/plan_storage.h"

namespace tx::micro {
namespace {

using MakeGraph = Graph (*)(int64_t nodes);

constexpr Target kTarget{.vector_bytes = 32, .vector_registers = 16, .has_fma = true};

Computation close(const Graph& graph) {
  return LoweringContext(SpecialScalars::UnlessParameter, graph).computation("");
}

// Freeing the graph is part of the time.
void build(benchmark::State& state, MakeGraph make) {
  for (auto _ : state) benchmark::DoNotOptimize(make(state.range(0)));
  report_growth(state);
}

// Parameters, the cache key and the verified computation.
void lower(benchmark::State& state, MakeGraph make) {
  const Graph graph = make(state.range(0));
  for (auto _ : state) benchmark::DoNotOptimize(close(graph));
  report_growth(state);
}

// The passes, fusion, scheduling and planning.
void to_kernels(benchmark::State& state, MakeGraph make) {
  const Computation computation = close(make(state.range(0)));
  for (auto _ : state) benchmark::DoNotOptimize(compile_to_kernels(computation, kTarget, nullptr));
  report_growth(state);
}

// Lifetimes and offsets.
void plan(benchmark::State& state, MakeGraph make) {
  // The library calls this several times in a row, and compiling takes far longer than planning.
  static std::pair<MakeGraph, int64_t> compiled;
  static loop::Program program;
  if (const std::pair wanted(make, state.range(0)); std::exchange(compiled, wanted) != wanted) {
    program = compile_to_kernels(close(make(state.range(0))), kTarget, nullptr);
  }
  for (auto _ : state) storage::plan_storage(program);
  state.counters["buffers"] = static_cast<double>(storage::find_temporaries(program).ids.size());
  report_growth(state);
}

const bool is_registered = [] {
  const std::pair<std::string, decltype(&build)> stages[] = {
      {"build", build}, {"lower", lower}, {"to_kernels", to_kernels}, {"plan", plan}};
  const std::pair<std::string, MakeGraph> shapes[] = {{"chain", chain},     {"training", training},
                                                      {"updates", updates}, {"branches", branches},
                                                      {"loops", loops},     {"carries", carries}};
  for (const auto& [stage, run] : stages) {
    for (const auto& [shape, make] : shapes) {
      benchmark::RegisterBenchmark((stage + "/" + shape).c_str(), run, make)->Apply(at_three_sizes);
    }
  }
  return true;
}();

}  // namespace
}  // namespace tx::micro
