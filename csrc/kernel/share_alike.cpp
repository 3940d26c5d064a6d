#include "kernel/share_alike.h"

#include <algorithm>
#include <map>

namespace tx::kernel {
namespace {

void share_in(const Program& program, Block& block, bool is_in_loop) {
  std::vector<Launch*> launches;
  for (Statement& statement : block) {
    if (auto* loop = std::get_if<Loop>(&statement)) {
      for (Block* inner : {&loop->condition, &loop->body}) share_in(program, *inner, true);
    } else if (auto* branch = std::get_if<Branch>(&statement)) {
      for (Block* inner : {&branch->on_true, &branch->on_false}) share_in(program, *inner, is_in_loop);
    } else if (auto* launch = std::get_if<Launch>(&statement)) {
      const Kernel& kernel = program.kernels[launch->kernel];
      if (kernel.shards > 1 && kernel.cycles >= kParallelCycles) launch->shared_cycles = kernel.cycles;
      if (kernel.shards > 1 && is_in_loop) launches.push_back(launch);
    }
  }

  // Only buffers as large as a kernel's result are divided as its shards are.
  const auto own_buffers = [&](const Launch& launch) {
    std::vector<BufferId> buffers = launch.buffers;
    std::erase_if(buffers, [&](BufferId id) {
      const Type& type = program.buffers[id].type;
      return type.bytes() < kResidentBytes || type.elements() != program.buffers[launch.buffers[0]].type.elements();
    });
    return buffers;
  };
  std::map<BufferId, int64_t> most_cycles;  // of the buffers that the block writes
  for (const Launch* launch : launches) most_cycles[launch->buffers[0]] = 0;
  for (const Launch* launch : launches) {
    for (const BufferId id : own_buffers(*launch)) {
      if (most_cycles.contains(id)) most_cycles[id] = std::max(most_cycles[id], launch->shared_cycles);
    }
  }
  for (Launch* launch : launches) {
    for (const BufferId id : own_buffers(*launch)) {
      if (most_cycles.contains(id)) launch->shared_cycles = std::max(launch->shared_cycles, most_cycles[id]);
    }
  }
}

}  // namespace

void share_alike(Program& program) { share_in(program, program.body, false); }

}  // namespace tx::kernel
