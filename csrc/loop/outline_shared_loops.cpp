#include <map>
#include <set>

#include "ir/cost_model.h"
#include "loop/copier.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

// Estimates stay below these, so that their products cannot overflow.
constexpr int64_t kMostSteps = 1 << 20, kMostWork = int64_t{1} << 40;
// Work is counted in scalar instructions.
constexpr int64_t kWorkPerCycle = 2 * cost::kInstructionsPerCycle;
// Uneven steps are dealt out in at least so many rounds, each of at least so many shards.
constexpr int64_t kRounds = 8, kShardsPerRound = 16;

// Writes one loop of the entry as a kernel, which runs the steps of its shards.
class LoopExtractor : public Copier {
 public:
  LoopExtractor(const Program& program, const Instruction& loop, FunctionBuilder& builder)
      : Copier(program.entry, builder), loop_(loop) {
    std::vector<Slot> own = slots_inside(from_, loop);
    std::erase_if(own, [&](Slot slot) { return !program.buffers[slot].is_temporary(); });
    for_each_instruction(from_, loop.body, [&](Reg, const Instruction& instruction) {
      for (const Slot slot : slots_of(instruction)) {
        if (!std::ranges::count(own, slot) && slots_.emplace(slot, slots_.size()).second) buffers.push_back(slot);
      }
    });
    std::erase_if(own, [&](Slot slot) {
      if (program.buffers[slot].space != Space::Arena || cost::is_small(program.buffers[slot].type)) return false;
      own_slots_[slots_.emplace(slot, slots_.size()).first->second] = slot;
      buffers.push_back(slot);
      return true;
    });
    for (const Slot slot : own) {
      slots_.emplace(slot, slots_.size());
      locals_.push_back(program.buffers[slot].space == Space::Heap ? Type{DType::Bool, {0}}
                                                                   : program.buffers[slot].type);
    }
  }

  Function run(Reg counter, int64_t unit) {
    const Reg begin = copy_of(loop_.operands[0]), end = copy_of(loop_.operands[1]);
    const auto run_shards = [&](const Index& first) {
      const auto step_at = [&](Reg shard) {
        return builder_.value_of(Index::of(begin) + (first + Index::of(shard)) * unit);
      };
      Loop own = *translated_loop();
      own.sharing = Sharing::Never;
      builder_.loop(step_at(builder_.shard_begin()), builder_.apply(Op::Min, step_at(builder_.shard_end()), end), own,
                    [&](Reg step) { copies_[counter] = step, copy_block(loop_.body); });
    };
    if (loop_.loop->sharing == Sharing::Interleaved) {
      const Reg units = units_in(builder_, begin, end, unit),
                shards = shards_for(builder_, units, Sharing::Interleaved);
      const Reg rounds = builder_.apply(Op::Div, builder_.value_of(Index::of(units) + Index::of(shards) + -1), shards);
      builder_.loop(builder_.constant(0), rounds, Loop{},
                    [&](Reg round) { run_shards(Index::of(builder_.apply(Op::Mul, round, shards))); });
    } else {
      run_shards({});
    }
    const std::optional<int64_t> first_row = builder_.known(begin);
    Function kernel = builder_.finish();
    kernel.slots = static_cast<int>(buffers.size());
    kernel.locals = std::move(locals_);
    kernel.own_slots = own_slots_;
    kernel.cycles = 1;
    kernel.is_outlined = true;
    if (const auto& sweep = loop_.loop->sweep;
        sweep && first_row >= 0 && own_slots_.empty() && loop_.loop->sharing == Sharing::IfFaster) {
      kernel.sweep = {*first_row, unit, 1, {}, sweep->written};
      for (const auto& [buffer, reach] : sweep->reaches) {
        if (slots_.contains(buffer)) kernel.sweep->reaches[slots_.at(buffer)] = reach;
      }
    }
    drop_unused(kernel);
    return kernel;
  }

  static Reg units_in(FunctionBuilder& builder, Reg begin, Reg end, int64_t unit) {
    return builder.divided_up(builder.apply(Op::Sub, builder.apply(Op::Max, end, begin), begin), unit);
  }

  static Reg shards_for(FunctionBuilder& builder, Reg units, Sharing sharing) {
    if (sharing != Sharing::Interleaved) return units;
    return builder.apply(Op::Min, units,
                         builder.apply(Op::Max, builder.divided(units, kRounds), builder.constant(kShardsPerRound)));
  }

  std::vector<Slot> buffers;   // of the entry, by slot
  std::vector<Reg> arguments;  // likewise

 private:
  std::shared_ptr<const Loop> translated_loop() const {
    Loop loop = *loop_.loop;
    loop.carries.clear();
    return std::make_shared<Loop>(std::move(loop));
  }

  Slot slot_for(Slot slot) override { return slots_.at(slot); }

  // What has no copy yet comes from outside the loop.
  Reg copy_of(Reg reg) override {
    if (copies_[reg] != kNone) return copies_[reg];
    const Instruction& outer = from_.at(reg);
    if (outer.code == Code::Constant || outer.lanes > 1) return copies_[reg] = copy(reg);
    arguments.push_back(reg);
    return copies_[reg] =
               builder_.pure({.code = Code::Argument, .dtype = outer.dtype, .number = std::ssize(arguments) - 1});
  }

  const Instruction& loop_;
  std::map<Slot, Slot> slots_;
  std::vector<Type> locals_;
  std::map<Slot, BufferId> own_slots_;
};

class Outliner : public Copier {
 public:
  Outliner(Program& program, FunctionBuilder& builder) : Copier(program.entry, builder), program_(program) {}

 private:
  Reg copy(Reg reg) override {
    const Instruction& loop = from_.at(reg);
    if (!loop.loop || loop.loop->sharing == Sharing::Never || !can_outline(loop)) return Copier::copy(reg);
    const Sharing sharing = loop.loop->sharing;
    const int64_t unit = loop.loop->lanes * loop.loop->copies;
    if (sharing != Sharing::Always && most_work(loop) < cost::kParallelCycles * kWorkPerCycle) return Copier::copy(reg);

    FunctionBuilder own;
    LoopExtractor extractor(program_, loop, own);
    program_.kernels.push_back(extractor.run(reg, unit));
    const Reg units = LoopExtractor::units_in(builder_, copy_of(loop.operands[0]), copy_of(loop.operands[1]), unit);
    std::vector<Reg> operands = {
        LoopExtractor::shards_for(builder_, units, sharing),
        sharing == Sharing::Always ? builder_.constant(kMostWork) : builder_.divided(work_of(loop), kWorkPerCycle)};
    for (const Reg argument : extractor.arguments) operands.push_back(copy_of(argument));
    const Launch launch{static_cast<int>(program_.kernels.size()) - 1, extractor.buffers, 1, true};
    return builder_.ordered({.code = Code::Call, .operands = operands, .call = std::make_shared<Call>(launch)});
  }

  bool can_outline(const Instruction& loop) const {
    bool can = true;
    std::set<Reg> inside;
    for_each_instruction(from_, loop.body, [&](Reg reg, const Instruction& instruction) {
      const Launch* launch = instruction.launch();
      // A large kernel is shared by itself, and needs no memory for each thread.
      can &= !instruction.call || (launch && (!instruction.operands.empty() ||
                                              program_.kernels[launch->kernel].cycles < 16 * cost::kParallelCycles));
      for (const Reg operand : instruction.operands) can &= inside.contains(operand) || is_passable(operand);
      inside.insert(reg);
    });
    return can;
  }

  bool is_passable(Reg reg) const {
    const Instruction& outer = from_.at(reg);
    if (outer.lanes == 1) return outer.code != Code::Variable && size_of(outer.dtype) <= 8;
    return outer.is_pure() && std::ranges::all_of(outer.operands, [&](Reg operand) { return is_passable(operand); });
  }

  int64_t work_of_one(const Instruction& instruction) const {
    if (const Launch* launch = instruction.launch()) {
      const int64_t cycles =
          instruction.operands.empty() ? program_.kernels[launch->kernel].cycles : cost::kAssumedSteps;
      return kWorkPerCycle * (cost::kCallCycles + cycles);
    }
    return instruction.code == Code::Apply ? cost::instructions_of(instruction.op, instruction.dtype)
                                           : instruction.is_access();
  }

  // A vector instruction takes the time of two scalar ones.
  static int64_t speed_up_of(const Instruction& loop) { return loop.loop ? std::max(loop.loop->lanes / 2, 1) : 1; }

  int64_t most_work(const Instruction& instruction) const {
    int64_t step = work_of_one(instruction);
    for (const Block* block : {&instruction.body, &instruction.otherwise}) {
      for (const Reg reg : *block) step = std::min(step + most_work(from_.at(reg)), kMostWork);
    }
    if (!instruction.loop) return step;
    const int64_t steps = instruction.loop->most_steps;
    return std::min(step * std::min(steps ? steps : kMostSteps, kMostSteps) / speed_up_of(instruction), kMostWork);
  }

  // As the running program estimates it, with the trip counts that it has before the loop.
  Reg work_of(const Instruction& control) {
    Index step;
    for (const Block* block : {&control.body, &control.otherwise}) {
      for (const Reg reg : *block) {
        step =
            from_.at(reg).is_control() ? step + Index::of(work_of(from_.at(reg))) : step + work_of_one(from_.at(reg));
      }
    }
    const Reg work = builder_.apply(Op::Min, builder_.value_of(step), builder_.constant(kMostWork));
    if (!control.loop) return work;
    const bool is_known = control.code == Code::For &&
                          std::ranges::all_of(control.operands, [&](Reg bound) { return copy_of(bound) != kNone; });
    const Reg steps =
        is_known ? LoopExtractor::units_in(builder_, copy_of(control.operands[0]), copy_of(control.operands[1]), 1)
                 : builder_.constant(control.loop->usual_steps ? control.loop->usual_steps : cost::kAssumedSteps);
    const Reg total = builder_.apply(Op::Mul, work, builder_.apply(Op::Min, steps, builder_.constant(kMostSteps)));
    return builder_.apply(Op::Min, builder_.divided(total, speed_up_of(control)), builder_.constant(kMostWork));
  }

  Program& program_;
};

}  // namespace

void outline_shared_loops(Program& program) {
  FunctionBuilder builder;
  program.entry = Outliner(program, builder).run();
}

}  // namespace tx::loop
