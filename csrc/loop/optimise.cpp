#include "loop/passes.h"
#include "loop/verifier.h"

namespace tx::loop {

void optimise(Program& program, PassOptions options, const std::function<void(const char*)>& after) {
  const auto step = [&](const char* name, void (*pass)(Program&)) {
    pass(program);
    drop_unused(program.entry);
    verify(program);
    if (after) after(name);
  };
  if (std::ranges::any_of(program.entry.instructions, [](const Instruction& x) { return bool(x.loop); })) {
    // The others see a counter in an address only once it is no longer in a buffer.
    step("promote_scalars", promote_scalars);
    // It moves a load in front of the loop and of its checks, where that still needs its clamp.
    step("forward_stores", forward_stores);
    step("drop_clamps", drop_clamps);
    // Only scalars can be passed to a kernel, so this comes before there are vectors to pass.
    if (options.shares_loops) step("outline_shared_loops", outline_shared_loops);
    step("vectorise_loops", vectorise_loops);
    step("unroll_scalar_loops", unroll_scalar_loops);
    if (options.blocks_in_time) step("block_in_time", block_in_time);
  }
  step("share_neighbour_loads", share_neighbour_loads);
  step("share_alike", share_alike);
}

}  // namespace tx::loop
