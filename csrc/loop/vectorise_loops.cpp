#include "ir/cost_model.h"
#include "ir/type_rules.h"
#include "loop/copier.h"
#include "loop/packet_writer.h"
#include "loop/passes.h"

namespace tx::loop {
namespace {

class Vectoriser : public Copier {
 public:
  // `temporaries` has the type of each slot that is one, which grows if each lane needs its own.
  Vectoriser(const Function& function, FunctionBuilder& builder, std::map<Slot, Type*> temporaries)
      : Copier(function, builder), temporaries_(std::move(temporaries)) {}

 private:
  Reg copy(Reg reg) override {
    const Instruction& loop = from_.at(reg);
    if (!loop.loop || loop.loop->lanes == 1) return Copier::copy(reg);
    bool is_possible = true;
    int64_t size = 0;
    std::set<Reg> inside, totals;
    for_each_instruction(from_, loop.body, [&](Reg inner, const Instruction& instruction) {
      const bool rotates = instruction.loop && !instruction.loop->rotations.empty();
      is_possible &=
          instruction.lanes == 1 && instruction.code <= Code::Require && !rotates && size_of(instruction.dtype) <= 8;
      size += instruction.code == Code::Apply ? cost::instructions_of(instruction.op, instruction.dtype) : 1;
      if (instruction.code == Code::Write && !inside.contains(instruction.operands[0]))
        totals.insert(instruction.operands[0]);
      inside.insert(inner);
    });
    if (!is_possible || (!totals.empty() && loop.loop->combiner == Op::Copy)) return Copier::copy(reg);
    write_packets(reg, totals, size * loop.loop->copies > cost::kStraightInstructions);
    return kNone;
  }

  // A long body is written once, under a mask. A short one has a version for whole packets too.
  void write_packets(Reg reg, const std::set<Reg>& totals, bool is_long) {
    const Loop& plan = *from_.at(reg).loop;
    const int64_t width = plan.lanes * plan.copies;
    const std::set<Slot> own = interleave_temporaries(from_.at(reg), width);
    const std::set<Reg> varying = find_varying(from_, reg, own);
    std::map<Reg, Reg> partial;
    for (const Reg total : totals) {
      const DType dtype = from_.at(total).dtype;
      partial[total] =
          builder_.variable(builder_.splat(builder_.constant(identity_of(plan.combiner, dtype), dtype), plan.lanes));
    }

    const Reg begin = copy_of(from_.at(reg).operands[0]);
    const Reg end = builder_.apply(Op::Max, copy_of(from_.at(reg).operands[1]), begin);
    const auto sweep = [&](Reg from, Reg packets, int copies, Reg limit, int64_t most) {
      builder_.loop(builder_.constant(0), packets, Loop{.most_steps = most, .carries = plan.carries}, [&](Reg packet) {
        PacketWriter writer(from_, builder_, copies_, varying, own, {plan.lanes, copies, width});
        for (const auto& [total, variable] : partial) writer.widen(total, {variable});
        writer.write(reg, builder_.value_of(builder_.index_of(from) + Index::of(packet) * (plan.lanes * copies)),
                     limit);
      });
    };
    const Reg count = builder_.apply(Op::Sub, end, begin);
    const int64_t most = ceil_div(plan.most_steps, width);
    if (is_long && builder_.known(builder_.apply(Op::Rem, count, builder_.constant(width))) != 0) {
      sweep(begin, builder_.divided_up(count, width), plan.copies, end, most);
    } else {
      const Reg whole = builder_.divided(count, width),
                rest = builder_.value_of(Index::of(begin) + Index::of(whole) * width);
      sweep(begin, whole, plan.copies, kNone, most);
      sweep(rest, builder_.divided_up(builder_.apply(Op::Sub, end, rest), plan.lanes), 1, end, plan.copies);
    }
    for (const auto& [total, variable] : partial) {
      const Reg combined = builder_.across(plan.combiner, builder_.read(variable));
      builder_.write(copy_of(total), builder_.apply(plan.combiner, builder_.read(copy_of(total)), combined));
    }
  }

  std::set<Slot> interleave_temporaries(const Instruction& loop, int64_t width) {
    std::set<Slot> own;
    for (const Slot slot : slots_inside(from_, loop)) {
      if (!temporaries_.contains(slot)) continue;
      own.insert(slot);
      temporaries_.at(slot)->shape.push_back(width);
    }
    return own;
  }

  const std::map<Slot, Type*> temporaries_;
};

bool has_lanes(const Function& function) {
  return std::ranges::any_of(function.instructions, [](const Instruction& x) { return x.loop && x.loop->lanes > 1; });
}

}  // namespace

void vectorise_loops(Program& program) {
  for (Function& kernel : program.kernels) {
    if (!has_lanes(kernel)) continue;
    std::map<Slot, Type*> locals;
    for (Type& type : kernel.locals) locals.emplace(kernel.slots + locals.size(), &type);
    for (const auto& [slot, buffer] : kernel.own_slots) locals.emplace(slot, &program.buffers[buffer].type);
    FunctionBuilder builder;
    kernel = Vectoriser(kernel, builder, std::move(locals)).run();
    drop_unused(kernel);
  }
  if (!has_lanes(program.entry)) return;
  std::map<Slot, Type*> temporaries;
  for (Slot slot = 0; slot < std::ssize(program.buffers); ++slot) {
    if (program.buffers[slot].is_temporary()) temporaries[slot] = &program.buffers[slot].type;
  }
  FunctionBuilder builder;
  program.entry = Vectoriser(program.entry, builder, std::move(temporaries)).run();
  for (Buffer& buffer : program.buffers) {
    if (buffer.space == Space::Registers && !cost::is_small(buffer.type)) buffer.space = Space::Arena;
  }
}

}  // namespace tx::loop
