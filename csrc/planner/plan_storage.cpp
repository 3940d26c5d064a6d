#include "planner/plan_storage.h"

#include <algorithm>

#include "planner/offsets.h"

namespace tx::planner {
namespace {

using namespace kernel;

// Numbers the statements in order, and finds the stretch of them over which each buffer is needed.
class Lifetimes {
 public:
  explicit Lifetimes(const Program& program) : intervals(program.buffers.size(), Interval{-1, -1, 0}) {
    walk(program.body);
  }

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
          [&](const Ordering& ordering) { use({ordering.keys, ordering.positions}); },
          [&](const Allocate& allocate) { use({allocate.elements}); }, [](const Free&) {},
          [&](const Branch& branch) {
            use({branch.flag});
            walk(branch.on_true);
            walk(branch.on_false);
          },
          [&](const Loop& loop) { walk(loop); });
    }
  }

  void walk(const Loop& loop) {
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

}  // namespace

void plan_storage(Program& program) {
  const Lifetimes lifetimes(program);
  std::vector<Buffer*> placed;
  std::vector<Interval> intervals;
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    Buffer& buffer = program.buffers[id];
    if (buffer.space != Space::Arena || lifetimes.intervals[id].lower < 0) continue;
    placed.push_back(&buffer);
    intervals.push_back(lifetimes.intervals[id]);
    intervals.back().size = round_up(buffer.type.bytes(), kArenaAlignment);
  }
  const Packing packing = pack_greedily(intervals);
  for (size_t k = 0; k < placed.size(); ++k) placed[k]->offset = packing.offsets[k];
  program.arena_bytes = packing.height;
}

}  // namespace tx::planner
