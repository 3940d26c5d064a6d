#include "storage/plan_storage.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "packing/problem.h"
#include "storage/offset_formulas.h"
#include "storage/plan_local.h"

namespace tx::storage {
namespace {

using namespace loop;

// A few milliseconds for a small program. For a large one, the time of two or three greedy plans.
constexpr int64_t kBaseSteps = 2'000'000;
constexpr int64_t kStepsPerBuffer = 3'000;

struct Interval {
  int64_t lower = -1, upper = -1;
};

// Numbers the entry's moments in order, and finds the stretch of them over which each buffer is needed. A call, a loop
// and a branch each start one, and so does a run of other instructions.
class Lifetimes {
 public:
  explicit Lifetimes(const Program& program) : intervals(program.buffers.size()), entry_(program.entry) {
    walk(entry_.body);
  }

  int64_t end() const { return now_ + 1; }

  std::vector<Interval> intervals;

 private:
  struct OpenLoop {
    int64_t start;
    std::vector<BufferId> outer_buffers;  // which every step needs
    std::vector<BufferId> own_buffers;    // that it is the first to use
  };

  void walk(const Block& block) {
    bool is_in_run = false;
    for (const Reg reg : block) {
      const Instruction& instruction = entry_.at(reg);
      const bool stands_alone = instruction.call || instruction.is_control();
      const std::vector<Slot> slots = slots_of(instruction);
      if (!stands_alone && slots.empty()) continue;
      now_ += !std::exchange(is_in_run, !stands_alone) || stands_alone;
      use(slots);
      if (instruction.call && std::holds_alternative<Inspect>(*instruction.call))
        std::get<Inspect>(*instruction.call).moment = now_;
      if (instruction.loop) {
        walk_loop(instruction);
      } else if (instruction.is_control()) {
        walk(instruction.body);
        walk(instruction.otherwise);
      }
    }
  }

  void walk_loop(const Instruction& loop) {
    loops_.push_back({++now_, {}});
    // Any buffer of a ring may hold a carry at any moment.
    for (const Rotation& rotation : loop.loop->rotations) use(rotation.ring);
    walk(loop.body);
    const OpenLoop finished = std::move(loops_.back());
    loops_.pop_back();
    use(finished.outer_buffers);
    for (const BufferId buffer : finished.own_buffers) {
      filled_from_[buffer] = finished.start - 1;
      if (!loops_.empty()) loops_.back().own_buffers.push_back(buffer);
    }
  }

  void use(const std::vector<BufferId>& buffers) {
    for (const BufferId buffer : buffers) {
      Interval& interval = intervals[buffer];
      if (interval.lower < 0 && !loops_.empty()) loops_.back().own_buffers.push_back(buffer);
      if (interval.lower < 0) interval.lower = now_;
      if (const auto filled = filled_from_.find(buffer); filled != filled_from_.end()) interval.lower = filled->second;
      interval.upper = now_ + 1;
      if (!loops_.empty() && interval.lower < loops_.back().start) loops_.back().outer_buffers.push_back(buffer);
    }
  }

  const Function& entry_;
  int64_t now_ = 0;
  std::vector<OpenLoop> loops_;
  // What a loop that has ended was the first to use. If that is used again, all of its steps may have filled it.
  std::unordered_map<BufferId, int64_t> filled_from_;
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
    const int64_t bytes = buffer.type.usual_bytes() + 2 * program.guard_bytes;
    temporaries.requests.push_back({lower, upper, packing::align_up(bytes, kArenaAlignment), kArenaAlignment});
  }
  return temporaries;
}

packing::Packing pack_temporaries(const std::vector<packing::Request>& requests) {
  return packing::pack(requests, {.steps = kBaseSteps + kStepsPerBuffer * std::ssize(requests)});
}

void plan_storage(Program& program, int64_t local_capacity) {
  plan_local(program, find_tenants(program), local_capacity);
  const Temporaries all = find_temporaries(program);
  Temporaries fixed, symbolic;
  for (size_t k = 0; k < all.ids.size(); ++k) {
    Temporaries& part = program.buffers[all.ids[k]].type.shape.is_symbolic() ? symbolic : fixed;
    part.ids.push_back(all.ids[k]), part.requests.push_back(all.requests[k]);
  }
  const packing::Packing packing = pack_temporaries(fixed.requests);
  for (size_t k = 0; k < fixed.ids.size(); ++k) program.buffers[fixed.ids[k]].offset = packing.offsets[k];
  program.arena_bytes = packing.height;
  if (!symbolic.ids.empty()) stack_on_arena(program, symbolic, pack_temporaries(symbolic.requests).offsets);
  for (size_t k = 0; program.guard_bytes && k < all.ids.size(); ++k) {
    Buffer& buffer = program.buffers[all.ids[k]];
    buffer.offset += program.guard_bytes;
    program.guarded.insert(program.guarded.end(), {all.ids[k], buffer.offset, buffer.type.bytes(),
                                                   all.requests[k].lower, all.requests[k].upper});
  }
}

}  // namespace tx::storage
