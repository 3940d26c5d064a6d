#include "ir/cost_model.h"
#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

bool is_worth_unrolling(const Function& function, const Instruction& loop) {
  if (loop.code != Code::For || !loop.loop->rotations.empty() || std::ssize(loop.body) > cost::kShortBody) return false;
  const auto is_load = [&](Reg reg) { return function.at(reg).code == Code::Load; };
  return (loop.loop->most_steps ? loop.loop->most_steps : loop.loop->usual_steps - 1) >= cost::kAssumedSteps &&
         std::ranges::any_of(loop.body, is_load) && std::ranges::all_of(loop.body, [&](Reg reg) {
           const Instruction& instruction = function.at(reg);
           const bool is_costly = instruction.code == Code::Apply && kind_of(instruction.op) == OpKind::Costly;
           return instruction.lanes == 1 && instruction.code <= Code::Write && !is_costly;
         });
}

class Unroller : public Copier {
 public:
  using Copier::Copier;

 private:
  Reg copy(Reg reg) override {
    const Instruction& loop = from_.at(reg);
    if (!is_worth_unrolling(from_, loop)) return Copier::copy(reg);
    const std::shared_ptr<const Loop> plan = translated(loop).loop;
    const Reg begin = copy_of(loop.operands[0]), end = builder_.apply(Op::Max, copy_of(loop.operands[1]), begin);
    const Reg groups = builder_.divided(builder_.apply(Op::Sub, end, begin), cost::kChains);
    const auto first_of = [&](Reg group) { return builder_.index_of(begin) + Index::of(group) * cost::kChains; };
    const auto step = [&](Reg counter) { copies_[reg] = counter, copy_block(loop.body); };
    builder_.loop(builder_.constant(0), groups, *plan, [&](Reg group) {
      for (int k = 0; k < cost::kChains; ++k) step(builder_.value_of(first_of(group) + k));
    });
    builder_.loop(builder_.value_of(first_of(groups)), end, *plan, step);
    return kNone;
  }
};

void unroll_in(Function& function) {
  if (std::ranges::none_of(function.instructions,
                           [&](const Instruction& x) { return is_worth_unrolling(function, x); }))
    return;
  FunctionBuilder builder;
  function = Unroller(function, builder).run();
  drop_unused(function);
}

}  // namespace

void unroll_scalar_loops(Program& program) {
  unroll_in(program.entry);
  for (Function& kernel : program.kernels) {
    if (kernel.is_outlined) unroll_in(kernel);
  }
}

}  // namespace tx::loop
