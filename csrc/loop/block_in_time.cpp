#include <map>
#include <set>

#include "ir/cost_model.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

void widen(std::optional<Range>& total, Range part) {
  total = total ? Range{std::min(total->lowest, part.lowest), std::max(total->highest, part.highest)} : part;
}

// The launches of a step, if it does nothing else to memory and each goes through its buffers by rows.
std::vector<Reg> launches_of(const Program& program, const Instruction& loop) {
  std::vector<Reg> launches;
  for (const Reg reg : loop.body) {
    const Instruction& instruction = program.entry.at(reg);
    if (instruction.launch() && program.kernels[instruction.launch()->kernel].sweep) {
      launches.push_back(reg);
    } else if (!instruction.is_pure() && instruction.code != Code::Read && instruction.code != Code::Write) {
      return {};
    }
  }
  return launches;
}

// All of a deferral that the kernels share. Nothing if the loop gains nothing from it.
std::optional<runtime::Deferral> plan_blocks(const Program& program, const Instruction& loop,
                                             const std::vector<Reg>& launches) {
  std::map<Slot, Slot> changed;  // each with the first of its ring, as any of a ring can be the same memory
  for (const Reg reg : launches) {
    const Launch& launch = *program.entry.at(reg).launch();
    const Function& kernel = program.kernels[launch.kernel];
    for_each_instruction(kernel, kernel.body, [&](Reg, const Instruction& instruction) {
      for (const Slot slot : slots_written_by(instruction)) {
        if (slot < kernel.slots) changed[launch.buffers[slot]] = launch.buffers[slot];
      }
    });
  }
  for (const Rotation& rotation : loop.loop->rotations) {
    for (const Slot slot : rotation.ring) changed[slot] = rotation.ring[0];
  }

  std::optional<Range> touched, written;
  std::map<Slot, int64_t> pitches, row_bytes;
  int64_t slack = 0, total_bytes = 0;
  for (const Reg reg : launches) {
    const Launch& launch = *program.entry.at(reg).launch();
    const Sweep& sweep = *program.kernels[launch.kernel].sweep;
    widen(written, sweep.written);
    // A shard that is not one row can reach into the next.
    if (sweep.rows != sweep.per_shards) slack = std::max(slack, ceil_div(sweep.rows, sweep.per_shards) + 1);
    for (Slot slot = 0; slot < std::ssize(launch.buffers); ++slot) {
      const Slot buffer = launch.buffers[slot];
      const auto reach = sweep.reaches.find(slot);
      if (reach != sweep.reaches.end())
        row_bytes[buffer] = reach->second.pitch * size_of(program.buffers[buffer].type.dtype);
      if (!changed.contains(buffer)) continue;
      if (reach == sweep.reaches.end() ||
          pitches.emplace(changed.at(buffer), reach->second.pitch).first->second != reach->second.pitch)
        return std::nullopt;
      widen(touched, reach->second.rows);
    }
  }
  if (!touched) return std::nullopt;
  int64_t bytes = 0;
  for (const auto& [buffer, own] : row_bytes) bytes += own, total_bytes += program.buffers[buffer].type.usual_bytes();
  const int64_t lag =
      std::max<int64_t>({touched->highest - written->lowest, written->highest - touched->lowest, 0}) + slack;
  const int64_t tile = ceil_div(cost::kFirstCacheBytes, bytes);
  for (const int64_t cache : {cost::kSecondCacheBytes, cost::kThirdCacheBytes}) {
    const int64_t rows = cache * 7 / 8 / bytes,
                  depth = std::min((rows - tile - lag) / std::max<int64_t>(lag, 1), cost::kDeepestBlock);
    // The rows in flight must be a small part of a thread's.
    const int64_t usable = std::min(depth, total_bytes / bytes / 8 / std::max<int64_t>(lag, 1));
    if (total_bytes > 3 * cache && usable > std::ssize(launches))
      return runtime::Deferral{.lag = lag, .depth = usable, .tile = tile};
  }
  return std::nullopt;
}

}  // namespace

void block_in_time(Program& program) {
  Function& entry = program.entry;
  for_each_instruction(entry, entry.body, [&](Reg at, const Instruction& loop) {
    const std::vector<Reg> launches = loop.code == Code::For ? launches_of(program, loop) : std::vector<Reg>{};
    const auto shared = launches.empty() ? std::nullopt : plan_blocks(program, loop, launches);
    if (!shared) return;
    Loop blocked = *loop.loop;
    blocked.defers_launches = true;
    for (const Reg reg : launches) {
      Launch launch = *entry.at(reg).launch();
      const Sweep& sweep = *program.kernels[launch.kernel].sweep;
      launch.deferral = {0, sweep.first_row, sweep.rows, sweep.per_shards, shared->lag, shared->depth, shared->tile};
      // Several steps are under way at once, so no two of their buffers may share memory.
      blocked.carries.insert(blocked.carries.end(), launch.buffers.begin(), launch.buffers.end());
      entry.instructions[reg].call = std::make_shared<Call>(std::move(launch));
    }
    entry.instructions[at].loop = std::make_shared<Loop>(std::move(blocked));
  });
}

}  // namespace tx::loop
