#include "runtime/fft.h"

#include <dlfcn.h>

#include <atomic>
#include <bit>
#include <map>
#include <memory>
#include <stdexcept>

#include "ir/cost_model.h"
#include "runtime/aten.h"

namespace tx::runtime {
namespace {

// The numbers of MKL's DFTI interface.
enum Setting {
  kCount = 7,
  kEvenStorage = 10,
  kPlacement,
  kInStrides,
  kOutStrides,
  kInDistance,
  kOutDistance,
  kThreads = 27
};
enum Choice { kComplexDomain = 32, kRealDomain = 33, kComplexPairs = 39, kNotInPlace = 44 };

constexpr int64_t kShardElements = 4096;
constexpr int64_t kLeastColumns = 16;  // MKL transforms neighbouring columns as one vector
constexpr size_t kMostPlans = 64;

std::atomic<bool> may_plan = true;

struct Mkl {
  long (*create_single)(void** plan, int domain, long length);
  long (*create_double)(void** plan, int domain, long length);
  long (*set)(void* plan, int setting, ...);
  long (*commit)(void* plan);
  long (*forward)(void* plan, void* input, ...);
  long (*backward)(void* plan, void* input, ...);
  long (*release)(void** plan);
  bool is_whole = true;

  Mkl() {
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(aten_library(), name));
      is_whole &= function != nullptr;
    };
    find(create_single, "DftiCreateDescriptor_s_1d");
    find(create_double, "DftiCreateDescriptor_d_1d");
    find(set, "DftiSetValue");
    find(commit, "DftiCommitDescriptor");
    find(forward, "DftiComputeForward");
    find(backward, "DftiComputeBackward");
    find(release, "DftiFreeDescriptor");
  }
};

const Mkl& mkl() {
  static const Mkl library;
  return library;
}

// Transforms of [outer, length, inner] along the middle. With an inner size of 1 they are rows, and else columns.
struct Transforms {
  FftKind kind;
  DType from, to;
  int64_t from_length, to_length, inner;

  int64_t length() const { return std::max(from_length, to_length); }
  auto operator<=>(const Transforms&) const = default;
};

struct PlanDeleter {
  void operator()(void* plan) const { mkl().release(&plan); }
};
using Plan = std::unique_ptr<void, PlanDeleter>;

Plan new_plan(const Transforms& form, int64_t count) {
  const bool is_real = is_float(form.from) || is_float(form.to);
  const bool is_single = form.from == DType::Complex64 || form.to == DType::Complex64;
  void* made = nullptr;
  if ((is_single ? mkl().create_single : mkl().create_double)(&made, is_real ? kRealDomain : kComplexDomain,
                                                              form.length()))
    return nullptr;
  Plan plan(made);
  const long strides[] = {0, form.inner};
  const bool are_rows = form.inner == 1;
  const bool fails = mkl().set(made, kPlacement, kNotInPlace) || mkl().set(made, kThreads, 1L) ||
                     (is_real && mkl().set(made, kEvenStorage, kComplexPairs)) ||
                     mkl().set(made, kCount, long{count}) || mkl().set(made, kInStrides, strides) ||
                     mkl().set(made, kOutStrides, strides) ||
                     mkl().set(made, kInDistance, are_rows ? long{form.from_length} : 1L) ||
                     mkl().set(made, kOutDistance, are_rows ? long{form.to_length} : 1L) || mkl().commit(made);
  return fails ? nullptr : std::move(plan);
}

// A plan has working memory, so each thread keeps its own.
void* plan_for(const Transforms& form, int64_t count) {
  thread_local std::map<std::pair<Transforms, int64_t>, Plan> plans;
  if (plans.size() > kMostPlans) plans.clear();
  Plan& plan = plans[{form, count}];
  if (!plan) plan = new_plan(form, count);
  return plan.get();
}

// The shards do not depend on the number of threads, so neither does the rounding.
struct Job {
  Transforms form;
  char *input, *output;
  int64_t lines;  // the rows, or the columns of one matrix
  int64_t lines_in_shard;
  std::atomic<bool> has_failed = false;

  int64_t shards_in_matrix() const { return ceil_div(lines, lines_in_shard); }

  void run(int64_t shard) {
    const int64_t matrix = shard / shards_in_matrix(), first = shard % shards_in_matrix() * lines_in_shard;
    const auto start = [&](char* memory, int64_t length, DType dtype) {
      return memory + (form.inner == 1 ? first * length : matrix * length * form.inner + first) * size_of(dtype);
    };
    void* const plan = plan_for(form, std::min(lines_in_shard, lines - first));
    const bool is_forward = form.kind == FftKind::Forward || form.kind == FftKind::FromReal;
    const auto compute = is_forward ? mkl().forward : mkl().backward;
    if (!plan || compute(plan, start(input, form.from_length, form.from), start(output, form.to_length, form.to)))
      has_failed = true;
  }
};

void run_shards(void* const* slots, int64_t begin, int64_t end) {
  for (int64_t shard = begin; shard < end; ++shard) static_cast<Job*>(slots[0])->run(shard);
}

void run_in_aten(KernelCall call, const Transforms& form) {
  using Kind = AtenArgument::Kind;
  const int64_t middle = 1, no_scaling = 0;
  const int64_t last = form.kind == FftKind::ToReal ? form.to_length : form.kind != FftKind::Backward;
  call.name = form.kind == FftKind::FromReal ? "aten::_fft_r2c"
              : form.kind == FftKind::ToReal ? "aten::_fft_c2r"
                                             : "aten::_fft_c2c";
  call.arguments = {
      call.arguments[0], {Kind::List, {&middle, 1}}, {Kind::Integer, {&no_scaling, 1}}, {Kind::Integer, {&last, 1}}};
  aten_call(call);
}

}  // namespace

void run_fft(const KernelCall& call, Team& team, int threads) {
  const KernelArgument& input = call.arguments[0];
  const int64_t outer = input.numbers[0], inner = input.numbers[2];
  const Transforms form{static_cast<FftKind>(call.arguments[1].numbers[0]),
                        input.dtype,
                        call.dtype,
                        input.numbers[1],
                        call.elements / (outer * inner),
                        inner};
  if (may_plan && mkl().is_whole) {
    const int64_t wanted = ceil_div(kShardElements, form.length());
    Job job{form, static_cast<char*>(input.memory), static_cast<char*>(call.result), inner == 1 ? outer : inner,
            inner == 1 ? wanted : round_up(wanted, kLeastColumns)};
    void* const slot = &job;
    const int64_t shards = job.shards_in_matrix() * (inner == 1 ? 1 : outer);
    const int64_t cycles = outer * inner * form.length() * std::bit_width<uint64_t>(form.length()) / 2;
    team.share(run_shards, &slot, shards, cost::threads_worth(cycles, shards, threads));
    if (!job.has_failed) return;
  }
  team.rest();
  run_in_aten(call, form);
}

void allow_planned_fft(bool is_allowed) { may_plan = is_allowed; }

}  // namespace tx::runtime
