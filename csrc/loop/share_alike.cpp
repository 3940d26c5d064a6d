#include <algorithm>
#include <map>

#include "ir/cost_model.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

void share_in(Program& program, const Block& block, bool is_in_loop) {
  std::vector<Launch*> launches;
  for (const Reg reg : block) {
    Instruction& instruction = program.entry.instructions[reg];
    for (const Block* inner : {&instruction.body, &instruction.otherwise}) {
      if (!inner->empty()) share_in(program, *inner, is_in_loop || instruction.loop);
    }
    if (!instruction.launch()) continue;
    const auto call = std::make_shared<Call>(*instruction.call);
    instruction.call = call;
    Launch& launch = std::get<Launch>(*call);
    const Function& kernel = program.kernels[launch.kernel];
    if (kernel.shards > 1 && (kernel.cycles >= cost::kParallelCycles || uses_sizes(kernel)))
      launch.shared_cycles = kernel.cycles;
    if (kernel.shards > 1 && is_in_loop) launches.push_back(&launch);
  }

  // Only buffers as large as a kernel's result are divided as its shards are.
  const auto own_buffers = [&](const Launch& launch) {
    std::vector<BufferId> buffers = launch.buffers;
    std::erase_if(buffers, [&](BufferId id) {
      const Type& type = program.buffers[id].type;
      return type.usual_bytes() < cost::kResidentBytes ||
             type.elements() != program.buffers[launch.buffers[0]].type.elements();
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

void share_alike(Program& program) { share_in(program, program.entry.body, false); }

}  // namespace tx::loop
