#include "codegen/emit_program.h"

#include "codegen/accesses.h"
#include "codegen/arithmetic.h"
#include "codegen/call_emitter.h"
#include "codegen/services.h"
#include "codegen/vector_math.h"
#include "ir/cost_model.h"

namespace tx::codegen {
namespace {

using namespace loop;
using runtime::Services;

// LLVM takes time quadratic in the length of a basic block. A call counts as several instructions.
constexpr int64_t kInstructionsPerBlock = 1024, kInstructionsPerCall = 8;
// In a block whose launches pass this many pointers, a run of them is a table.
constexpr size_t kManyPointers = 1500, kShortestTable = 8;
constexpr size_t kMostHoistedPointers = 16;

class FunctionEmitter {
 public:
  FunctionEmitter(ModuleWriter& module, SizeTable& sizes, const Program& program, const Function& function)
      : program_(program),
        function_(function),
        has_services_(&function == &program.entry || function.is_outlined),
        out_(module),
        sizes_(sizes),
        calls_(out_, sizes, program, function),
        values_(function.instructions.size()) {}

  void emit_entry() {
    if (program_.symbol_count) SizeTable::fill(out_, load_pointer(out_, "%pointers", program_.symbols_position));
    calls_.prepare_inspections();
    for_each_instruction(function_, function_.body, [&](Reg, const Instruction& instruction) {
      for (const Slot slot : slots_of(instruction)) {
        if (program_.buffers[slot].space != Space::Registers || !is_reserved_.insert(slot).second) continue;
        calls_.set_pointer(slot, on_stack(program_.buffers[slot].type));
      }
    });
    emit_body();
    finish("ret i32 0", "ret i32 1", "i32 @run(ptr noalias readonly %pointers, ptr %arena, ptr %services)");
  }

  void emit_kernel(const std::string& name) {
    for (Slot slot = 0; slot < function_.slots; ++slot) calls_.set_pointer(slot, load_pointer(out_, "%table", slot));
    if (has_services_) out_.line("%services = load ptr, ptr " + table_at(0));
    if (takes_sizes(program_, function_)) out_.line("%sizes = load ptr, ptr " + table_at(has_services_));
    std::vector<std::string> on_heap;
    int64_t stack_bytes = 0;
    const auto own_memory = [&](const Type& type) {
      const bool fits = fits_on_stack(type, stack_bytes);
      fits ? void(stack_bytes += type.bytes())
           : on_heap.push_back(allocate(sizes_.value_of(out_, type.elements()), type.dtype));
      return fits ? on_stack(type) : on_heap.back();
    };
    for (size_t k = 0; k < function_.locals.size(); ++k)
      calls_.set_pointer(function_.slots + k, own_memory(function_.locals[k]));
    for (const auto& [slot, buffer] : function_.own_slots) {
      const std::string own = own_memory(program_.buffers[buffer].type),
                        is_first = out_.assign("icmp eq i64 %begin, 0");
      calls_.set_pointer(slot, out_.assign(str("select i1 ", is_first, ", ptr ", calls_.pointer(slot), ", ptr ", own)));
    }
    emit_body();
    for (const std::string& memory : on_heap) release(memory);
    finish("ret void", "ret void", "internal void " + name + "(ptr %table, i64 %begin, i64 %end)");
  }

 private:
  // What one pass through a block takes.
  struct Work {
    int64_t cycles = 0;
    bool has_loop = false, has_call = false;
  };

  // Where a ring's pointers are kept from step to step, and what they were before the loop.
  struct Ring {
    const Rotation& rotation;
    std::vector<std::string> originals, variables, outer;
  };

  static bool is_math(const Instruction& instruction) {
    return instruction.code == Code::Apply && is_float(instruction.dtype) &&
           cost::instructions_of(instruction.op, instruction.dtype) == cost::kCostlyInstructions;
  }

  void emit_body() {
    int64_t functions = 0;
    for_each_instruction(function_, function_.body,
                         [&](Reg, const Instruction& instruction) { functions += is_math(instruction); });
    calls_math_ = functions > cost::kMostInlinedFunctions;
    if (has_services_) {
      poll_budget_ = out_.allocate("i64", 8);
      out_.line(str("store i64 ", cost::kCyclesBetweenPolls, ", ptr ", poll_budget_));
    }
    emit(function_.body);
  }

  void finish(const std::string& on_success, const std::string& on_failure, const std::string& signature) {
    calls_.finish();
    out_.line(on_success);
    out_.label("failed");
    out_.line(on_failure);
    out_.finish(signature);
  }

  // Of what follows the slots.
  std::string table_at(int64_t position) {
    return out_.assign(str("getelementptr ptr, ptr %table, i64 ", function_.slots + position));
  }

  // LLVM 22's SROA joins the vector stores that one load reads at the store with the highest address, though the
  // others may come later and their values not yet exist. It leaves that out for a variable that has a marker.
  std::string on_stack(const Type& type) {
    const std::string variable = out_.allocate(str("[", type.bytes(), " x i8]"), type.bytes() > 16 ? 64 : 16);
    if (type.usual_elements() > 1) out_.call("void", "llvm.lifetime.start.p0", {{"ptr", variable}});
    return variable;
  }

  std::string allocate(const std::string& elements, DType dtype) {
    const std::string result = out_.allocate("ptr", 8);
    call_service(out_, offsetof(Services, allocate),
                 str(", ptr ", result, ", i64 ", elements, ", i64 ", size_of(dtype)));
    return out_.assign("load ptr, ptr " + result);
  }

  void release(const std::string& memory) { call_service(out_, offsetof(Services, release), ", ptr " + memory); }

  Work emit(const Block& block) {
    const auto fits = [&](Reg reg) { return calls_.fits_in_table(function_.at(reg)); };
    size_t passed = 0;
    for (const Reg reg : block) passed += fits(reg) ? function_.at(reg).launch()->buffers.size() : 0;
    Work work;
    int64_t length = 0, instructions = 0;
    for (auto at = block.begin(); at != block.end();) {
      // The loader would have to write to a table of functions.
      const auto end =
          passed < kManyPointers || out_.module.target.is_standalone ? at : std::find_if_not(at, block.end(), fits);
      const Instruction& instruction = function_.at(*at);
      if (end - at >= static_cast<ptrdiff_t>(kShortestTable)) {
        work.cycles += calls_.emit_table({std::exchange(at, end), end});
      } else {
        emit(*at++, work);
      }
      work.has_call |= bool(instruction.call);
      instructions += instruction.code == Code::Apply ? cost::instructions_of(instruction.op, instruction.dtype) : 1;
      if (has_services_ && (length += instruction.call ? kInstructionsPerCall : 1) >= kInstructionsPerBlock)
        length = 0, start_basic_block();
    }
    work.cycles = std::min(work.cycles + instructions / cost::kInstructionsPerCycle + 1, cost::kCyclesBetweenPolls);
    return work;
  }

  // By a branch that LLVM cannot see is always taken.
  void start_basic_block() {
    const std::string next = out_.fresh("next"), count = out_.assign(opaque("i64", str(++basic_blocks_)));
    out_.branch(out_.assign("icmp ne i64 " + count + ", 0"), next, "failed", /*false_is_rare=*/true);
    out_.label(next);
  }

  void emit(Reg reg, Work& work) {
    const Instruction& instruction = function_.at(reg);
    std::vector<Operand> operands;
    for (const Reg operand : instruction.operands) operands.push_back(values_[operand]);
    if (instruction.is_control()) {
      const Work inner = instruction.loop ? emit_loop(reg, operands) : emit_branch(instruction, operands[0]);
      work = {work.cycles + inner.cycles, work.has_loop || inner.has_loop, work.has_call || inner.has_call};
    } else if (instruction.call) {
      work.cycles += calls_.emit(*instruction.call, operands);
      if (!operands.empty()) charge(operands[1].name);
    } else {
      values_[reg] = emit(instruction, std::move(operands));
    }
  }

  Operand emit(const Instruction& instruction, std::vector<Operand> operands) {
    const DType dtype = instruction.dtype;
    const int lanes = instruction.lanes;
    switch (instruction.code) {
      case Code::Constant: return constant(instruction.number, dtype);
      case Code::ShardBegin: return {"%begin"};
      case Code::ShardEnd: return {"%end"};
      case Code::Size: return {sizes_.value_of(out_, instruction.size)};
      case Code::Argument:
        return out_.assign(
            "load " + type_name(dtype) + ", ptr " + table_at(1 + takes_sizes(program_, function_) + instruction.number),
            dtype, 1);
      case Code::Lanes: return lane_numbers(lanes);
      case Code::Splat: return splat(out_, operands[0], lanes);
      case Code::Shift: {
        Ints picked = count_up(lanes);
        for (int64_t& lane : picked) lane += instruction.number;
        return out_.assign(
            "shufflevector " + operands[0].typed() + ", " + operands[1].typed() + ", " + shuffle_mask(picked), dtype,
            lanes);
      }
      case Code::Apply:
        return calls_math_ && is_math(instruction) ? call_math(out_, instruction.op, operands)
                                                   : apply(out_, instruction.op, operands, dtype);
      case Code::Across: return combine_lanes(out_, instruction.op, operands[0]);
      case Code::Load:
      case Code::Store:
        return emit_access(out_, instruction, calls_.pointer(instruction.slot), std::move(operands), has_services_);
      case Code::Read:
        return out_.assign("load " + type_name(dtype, lanes) + ", ptr " + operands[0].name, dtype, lanes);
      case Code::Variable:
        operands.insert(operands.begin(), Operand{out_.allocate(type_name(dtype, lanes), 64)});
        [[fallthrough]];
      case Code::Write: out_.line("store " + operands[1].typed() + ", ptr " + operands[0].name); return operands[0];
      case Code::LeaveUnless: {
        const std::string step = out_.fresh("step");
        out_.branch(operands[0].name, step, exits_.back());
        out_.label(step);
        break;
      }
      case Code::Require: require(out_, operands[0].name, instruction.number, [&] { return operands[1].name; }); break;
      case Code::Allocate: calls_.set_pointer(instruction.slot, allocate(operands[0].name, dtype)); break;
      default: release(calls_.pointer(instruction.slot));
    }
    return {};
  }

  Work emit_branch(const Instruction& branch, const Operand& flag) {
    const std::string labels[] = {out_.fresh("then"), out_.fresh("else")}, done = out_.fresh("joined");
    branch.number
        ? out_.branch(apply(out_, Op::Not, {flag}, DType::Bool).name, labels[1], labels[0], /*false_is_rare=*/true)
        : out_.branch(flag.name, labels[0], labels[1]);
    Work most;
    for (const int side : {0, 1}) {
      out_.label(labels[side]);
      const Work work = emit(side == 0 ? branch.body : branch.otherwise);
      most = {std::max(most.cycles, work.cycles), most.has_loop || work.has_loop, most.has_call || work.has_call};
      out_.jump(done);
    }
    out_.label(done);
    return most;
  }

  Work emit_loop(Reg reg, const std::vector<Operand>& bounds) {
    const Instruction& loop = function_.at(reg);
    std::vector<Ring> rings;
    for (const Rotation& rotation : loop.loop->rotations) rings.push_back(start_ring(rotation));
    const std::map<Slot, std::string> outer_pointers = hoist_pointers(loop);
    const std::string before = out_.fresh("before"), body = out_.fresh("body"), latch = out_.fresh("latch"),
                      next = out_.fresh();
    const bool counts = loop.code == Code::For;
    exits_.push_back(out_.fresh("after"));
    out_.jump(before);
    out_.label(before);
    counts ? out_.branch(compare(out_, "slt", bounds[0], bounds[1]).name, body, exits_.back()) : out_.jump(body);
    out_.label(body);
    if (counts)
      values_[reg] = {out_.assign(str("phi i64 [", bounds[0].name, ", %", before, "], [", next, ", %", latch, "]"))};
    for (const Ring& ring : rings) load_ring(ring);

    Work work = emit(loop.body);
    for (const Ring& ring : rings) rotate(ring);
    // A loop that is bounded and innermost, or short, is charged to the loop around it.
    const int64_t steps = std::min(loop.loop->most_steps, cost::kCyclesBetweenPolls);
    const bool polls = has_services_ &&
                       (!steps || work.has_call || (work.has_loop && steps * work.cycles > cost::kCyclesBetweenPolls));
    if (polls) poll(work.cycles);
    out_.jump(latch);
    out_.label(latch);
    if (counts) out_.line(next + " = add nsw i64 " + values_[reg].name + ", 1");
    counts ? out_.branch(compare(out_, "slt", {next}, bounds[1]).name, body, exits_.back()) : out_.jump(body);
    out_.label(exits_.back());
    exits_.pop_back();
    if (loop.loop->defers_launches)
      call_service(out_, offsetof(Services, defer), ", ptr null, ptr null, i64 0, ptr null");
    for (const auto& [slot, name] : outer_pointers) calls_.set_pointer(slot, name);
    for (const Ring& ring : rings) end_ring(ring);
    return {polls ? 1 : steps * work.cycles, true, work.has_call};
  }

  // Those of a short innermost loop are made before it. Returns what their slots had.
  std::map<Slot, std::string> hoist_pointers(const Instruction& loop) {
    std::map<Slot, std::string> outer;
    bool is_plain = loop.loop->rotations.empty();
    for_each_instruction(function_, loop.body, [&](Reg, const Instruction& instruction) {
      is_plain &= !instruction.loop && instruction.code <= Code::Require;
      if (instruction.is_access()) outer[instruction.slot];
    });
    if (!is_plain || outer.size() > kMostHoistedPointers) return {};
    for (auto& [slot, name] : outer) name = calls_.set_pointer(slot, calls_.pointer(slot));
    return outer;
  }

  std::string charge(const std::string& cycles) {
    const std::string left = out_.assign("sub i64 " + out_.assign("load i64, ptr " + poll_budget_) + ", " + cycles);
    out_.line("store i64 " + left + ", ptr " + poll_budget_);
    return left;
  }

  void poll(int64_t cycles) {
    const std::string due = out_.fresh("due"), done = out_.fresh("polled");
    out_.branch(out_.assign("icmp sgt i64 " + charge(str(cycles)) + ", 0"), done, due, /*false_is_rare=*/true);
    out_.label(due);
    out_.line(str("store i64 ", cost::kCyclesBetweenPolls, ", ptr ", poll_budget_));
    call_service(out_, offsetof(Services, poll), "");
    out_.jump(done);
    out_.label(done);
  }

  Ring start_ring(const Rotation& rotation) {
    Ring ring{rotation, calls_.pointers(rotation.ring)};
    for (size_t k = 0; k < rotation.ring.size(); ++k) {
      ring.outer.push_back(calls_.set_pointer(rotation.ring[k], ring.originals[k]));
      ring.variables.push_back(out_.allocate("ptr", 8));
      out_.line("store ptr " + ring.originals[k] + ", ptr " + ring.variables[k]);
    }
    return ring;
  }

  void load_ring(const Ring& ring) {
    for (size_t k = 0; k < ring.variables.size(); ++k)
      calls_.set_pointer(ring.rotation.ring[k], out_.assign("load ptr, ptr " + ring.variables[k]));
  }

  void rotate(const Ring& ring) {
    const std::vector<std::string> current = calls_.pointers(ring.rotation.ring);
    for (size_t k = 0; k < current.size(); ++k)
      out_.line("store ptr " + current[(k + 1) % current.size()] + ", ptr " + ring.variables[k]);
  }

  void end_ring(const Ring& ring) {
    load_ring(ring);
    std::vector<std::string> table = calls_.pointers(ring.rotation.ring);
    table.insert(table.end(), ring.originals.begin(), ring.originals.end());
    calls_.undo_rotation(ring.rotation, table);
    for (size_t k = 0; k < ring.outer.size(); ++k) calls_.set_pointer(ring.rotation.ring[k], ring.outer[k]);
  }

  const Program& program_;
  const Function& function_;
  const bool has_services_;
  FunctionWriter out_;
  SizeTable& sizes_;
  CallEmitter calls_;
  std::vector<Operand> values_;
  std::set<Slot> is_reserved_;
  std::vector<std::string> exits_;  // of the loops around
  std::string poll_budget_;
  int64_t basic_blocks_ = 0;
  bool calls_math_ = false;
};

}  // namespace

std::string emit_program(const Program& program, const Target& target, const Sizes& formulas, int64_t symbol_count) {
  ModuleWriter module(target);
  SizeTable sizes(program);
  FunctionEmitter(module, sizes, program, program.entry).emit_entry();
  for (size_t id = 0; id < program.kernels.size(); ++id)
    FunctionEmitter(module, sizes, program, program.kernels[id]).emit_kernel(str("@kernel", id));
  if (program.symbol_count) sizes.finish(module);
  if (target.is_standalone) define_formulas(module, "@evaluate", formulas, symbol_count);
  return module.finish();
}

}  // namespace tx::codegen
