#include "storage/plan_storage.h"

#include <algorithm>

#include "packing/problem.h"
#include "storage/plan_local.h"

namespace tx::storage {
namespace {

using namespace kernel;

// A few milliseconds for a small program. For a large one, the time of two or three greedy plans.
constexpr int64_t kBaseSteps = 2'000'000;
constexpr int64_t kStepsPerBuffer = 3'000;

struct Interval {
  int64_t lower = -1, upper = -1;
};

// Numbers the statements in order, and finds the stretch of them over which each buffer is needed.
class Lifetimes {
 public:
  explicit Lifetimes(const Program& program) : intervals(program.buffers.size()) { walk(program.body); }

  int64_t end() const { return now_ + 1; }

  std::vector<Interval> intervals;

 private:
  struct OpenLoop {
    int64_t start;
    std::vector<BufferId> outer_buffers;  // which every step needs
  };

  void walk(const Block& block) {
    for (const Statement& statement : block) {
      ++now_;
      match(
          statement, [&](const Launch& launch) { use(launch.buffers); },
          [&](const HostCall& call) { use(call.buffers); },
          [&](const Check& check) { use({check.flag, check.detail}); },
          [&](const MatrixProduct& product) { use({product.left.buffer, product.right.buffer, product.result}); },
          [&](const AtenCall& call) { use(call.buffers); },
          [&](const Ordering& ordering) { use({ordering.keys, ordering.positions}); },
          [&](const Allocate& allocate) { use({allocate.elements}); }, [](const Free&) {},
          [&](const Inspect& inspect) { inspect.moment = now_; },
          [&](const Tile& tile) { use({tile.stored, tile.plain.buffer}); },
          [&](const StreamedLaunch& launch) {
            for (const StreamInput& input : launch.inputs) use({input.source, input.storage});
            for (const Launch& variant : launch.variants) use(variant.buffers);
          },
          [&](const Branch& branch) {
            use({branch.flag});
            walk(branch.on_true);
            walk(branch.on_false);
          },
          [&](const Loop& loop) { walk(loop); });
    }
  }

  void walk(const Loop& loop) {
    use(loop.carries);
    // Any buffer of a ring may hold a carry at any moment.
    for (const Rotation& rotation : loop.rotations) use(rotation.ring);
    loops_.push_back({++now_, {}});
    for (const Rotation& rotation : loop.rotations) use(rotation.ring);
    walk(loop.condition);
    ++now_;
    use({loop.flag});
    walk(loop.body);
    const OpenLoop finished = std::move(loops_.back());
    loops_.pop_back();
    use(finished.outer_buffers);
  }

  void use(const std::vector<BufferId>& buffers) {
    for (const BufferId buffer : buffers) {
      Interval& interval = intervals[buffer];
      if (interval.lower < 0) interval.lower = now_;
      interval.upper = now_ + 1;
      if (!loops_.empty() && interval.lower < loops_.back().start) loops_.back().outer_buffers.push_back(buffer);
    }
  }

  int64_t now_ = 0;
  std::vector<OpenLoop> loops_;
};

std::vector<LocalBuffer> find_tenants(const Program& program) {
  std::vector<LocalBuffer> locals;
  if (std::ranges::none_of(program.buffers, &Buffer::local_bytes)) return locals;
  const Lifetimes lifetimes(program);
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    // The caller holds its tensors from start to end.
    const auto [lower, upper] = buffer.space == Space::Caller ? Interval{0, lifetimes.end()} : lifetimes.intervals[id];
    if (buffer.local_bytes > 0 && lower >= 0) locals.push_back({id, {lower, upper, buffer.local_bytes}});
  }
  return locals;
}

}  // namespace

Temporaries find_temporaries(const Program& program) {
  const Lifetimes lifetimes(program);
  Temporaries temporaries;
  for (BufferId id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    const auto [lower, upper] = lifetimes.intervals[id];
    if (buffer.space != Space::Arena || lower < 0) continue;
    temporaries.ids.push_back(id);
    const int64_t bytes = buffer.type.bytes() + 2 * program.guard_bytes;
    temporaries.requests.push_back({lower, upper, packing::align_up(bytes, kArenaAlignment), kArenaAlignment});
  }
  return temporaries;
}

packing::Packing pack_temporaries(const std::vector<packing::Request>& requests) {
  return packing::pack(requests, {.steps = kBaseSteps + kStepsPerBuffer * std::ssize(requests)});
}

void plan_storage(Program& program, int64_t local_capacity) {
  plan_local(program, find_tenants(program), local_capacity);
  const auto [ids, requests] = find_temporaries(program);
  const packing::Packing packing = pack_temporaries(requests);
  for (size_t k = 0; k < ids.size(); ++k) {
    Buffer& buffer = program.buffers[ids[k]];
    buffer.offset = packing.offsets[k];
    if (program.guard_bytes == 0) continue;
    buffer.offset += program.guard_bytes;
    program.guarded.push_back({ids[k], buffer.offset, buffer.type.bytes(), requests[k].lower, requests[k].upper});
  }
  program.arena_bytes = packing.height;
}

}  // namespace tx::storage
