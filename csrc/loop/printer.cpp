#include "loop/printer.h"

#include <set>

#include "support/error.h"

namespace tx::loop {
namespace {

std::string names(const std::vector<BufferId>& buffers) {
  return join(buffers, [](BufferId buffer) { return "b" + std::to_string(buffer); });
}

std::string location_text(const Buffer& buffer) {
  switch (buffer.space) {
    case Space::Caller: return str("pointer ", buffer.offset);
    case Space::Arena: return str("arena at ", buffer.offset);
    case Space::Local:
      return buffer.local_bytes ? str(buffer.is_in_l1 ? "l1" : "scratch", " at ", buffer.offset) : "the runtime";
    case Space::Registers: return "registers";
    default: return "the heap, at most";
  }
}

void print_stream(const StreamedLaunch& launch, const std::string& indent, std::string& text) {
  text += str("for each piece, at b", launch.position, ":\n");
  for (const StreamInput& input : launch.inputs) {
    text += str(indent, "  stream_layout(", names({input.storage, input.source}), ") ", input.streaming.text(), "\n");
  }
  for (const Launch& variant : launch.variants) {
    text += str(indent, &variant == &launch.variants[0] ? "  launch" : "  or", " kernel", variant.kernel, "(",
                names(variant.buffers), ")\n");
  }
}

class FunctionPrinter {
 public:
  // The entry's slots are printed as the buffers that they are.
  FunctionPrinter(const Function& function, bool is_entry) : function_(function), is_entry_(is_entry) {}

  std::string run() {
    print(function_.body, "  ");
    return std::move(text_);
  }

 private:
  std::string name_of(Reg reg) const {
    const Instruction& instruction = function_.at(reg);
    if (instruction.code != Code::Constant) return "r" + std::to_string(reg);
    const std::string number = scalar_text(instruction.number, instruction.dtype);
    return instruction.dtype == DType::Int64 ? number : str(tx::name_of(instruction.dtype), "(", number, ")");
  }

  std::string names_of(const std::vector<Reg>& regs) const {
    return join(regs, [&](Reg reg) { return name_of(reg); });
  }
  std::string slot_text(Slot slot) const { return (is_entry_ ? "b" : "slot") + std::to_string(slot); }
  std::string slots_text(const std::vector<Slot>& slots) const {
    return join(slots, [&](Slot slot) { return slot_text(slot); });
  }

  std::string address_text(const Instruction& access) const {
    std::string text = slot_text(access.slot) + "[" + name_of(access.operands[0]);
    if (access.number) text += " + " + std::to_string(access.number);
    if (access.lanes > 1) text += str(" + ", access.stride, " * lane, lane < ", access.active);
    return text + "]";
  }

  std::string mask_text(const Instruction& access, size_t position) const {
    return access.operands.size() > position ? " where " + name_of(access.operands[position]) : "";
  }

  std::string expression_text(const Instruction& instruction) const {
    const std::string operands = names_of(instruction.operands);
    switch (instruction.code) {
      case Code::ShardBegin: return "shard_begin";
      case Code::ShardEnd: return "shard_end";
      case Code::Argument: return str("argument ", instruction.number);
      case Code::Size: return "size " + instruction.size.text();
      case Code::Lanes: return "lane";
      case Code::Splat: return "splat(" + operands + ")";
      case Code::Shift: return str("shift(", operands, ", by ", instruction.number, ")");
      case Code::Apply: return std::string(tx::name_of(instruction.op)) + "(" + operands + ")";
      case Code::Across: return str("across_lanes(", tx::name_of(instruction.op), ", ", operands, ")");
      case Code::Variable: return "variable(" + operands + ")";
      case Code::Load: return address_text(instruction) + mask_text(instruction, 1);
      default: return "read(" + operands + ")";
    }
  }

  std::string line_of(Reg reg, const Instruction& instruction) const {
    const auto operand = [&](size_t k) { return name_of(instruction.operands[k]); };
    switch (instruction.code) {
      case Code::Store: return address_text(instruction) + " = " + operand(1) + mask_text(instruction, 2);
      case Code::Write: return operand(0) + " <- " + operand(1);
      case Code::For:
        return str(is_entry_ ? "loop: for r" : "for r", reg, " in [", operand(0), ", ", operand(1), ")",
                   plan_text(*instruction.loop), is_entry_ ? "" : ":");
      case Code::While: return "loop:";
      case Code::LeaveUnless: return "leave unless " + operand(0);
      case Code::If: return "if " + operand(0) + ":";
      case Code::Require: return str("require ", operand(0), ", or fail ", instruction.number, " with ", operand(1));
      case Code::Allocate:
        return str("allocate ", slot_text(instruction.slot), ": ", tx::name_of(instruction.dtype), "[", operand(0),
                   "]");
      case Code::Free: return "free " + slot_text(instruction.slot);
      default: break;
    }
    std::string text = "r" + std::to_string(reg) + ": " + std::string(tx::name_of(instruction.dtype));
    if (instruction.lanes > 1) text += "x" + std::to_string(instruction.lanes);
    return text + " = " + expression_text(instruction);
  }

  static std::string plan_text(const Loop& loop) {
    return (loop.sharing == Sharing::Never ? "" : ", independent") +
           (loop.lanes > 1 ? str(", in ", loop.copies, " x ", loop.lanes, " lanes") : "") +
           (loop.skew ? str(", skewed by ", loop.skew) : "");
  }

  void print(const Block& block, const std::string& indent) {
    for (const Reg reg : block) {
      const Instruction& instruction = function_.at(reg);
      if (instruction.code == Code::Constant) continue;
      text_ += indent;
      if (instruction.call) {
        print_call(instruction, indent, text_);
        continue;
      }
      text_ += line_of(reg, instruction) + "\n";
      if (!instruction.is_control()) continue;
      print(instruction.body, indent + "  ");
      if (!instruction.otherwise.empty()) text_ += indent + "else:\n";
      print(instruction.otherwise, indent + "  ");
      for (const Rotation& rotation : instruction.loop ? instruction.loop->rotations : std::vector<Rotation>{}) {
        text_ += str(indent, "  rotate ", slots_text(rotation.ring), "\n");
      }
    }
  }

  void print_call(const Instruction& instruction, const std::string& indent, std::string& text) const {
    match(
        *instruction.call,
        [&](const Launch& launch) {
          text += str("launch kernel", launch.kernel, "(", slots_text(launch.buffers), ")",
                      launch.shared_cycles ? " on threads" : "",
                      launch.deferral ? str(", blocked ", launch.deferral->depth, " deep") : "",
                      instruction.operands.empty() ? "" : " with " + names_of(instruction.operands), "\n");
        },
        [&](const Inspect& inspect) { text += str("inspect at moment ", inspect.moment, "\n"); },
        [&](const HostCall& call) { text += str("call ", call.name, "(", names(call.buffers), ")\n"); },
        [&](const AtenCall& call) { text += str(call.name, "(", names(call.buffers), ")\n"); },
        [&](const Tile& tile) {
          text += str("to_layout(", names({tile.stored, tile.plain.buffer}), ") ", tile.type.text(), "\n");
        },
        [&](const StreamedLaunch& launch) { print_stream(launch, indent, text); },
        [&](const Ordering& ordering) {
          text += str("order(", names({ordering.positions, ordering.keys}), ") first ", ordering.count, "\n");
        },
        [&](const MatrixProduct& product) {
          text += str("aten_product(", names({product.result, product.left.buffer, product.right.buffer}), ")\n");
        });
  }

  const Function& function_;
  const bool is_entry_;
  std::string text_;
};

}  // namespace

std::string print(const Function& kernel) {
  std::string text = kernel.is_outlined  ? "  shards: as launched\n"
                     : kernel.shards > 1 ? str("  shards: ", kernel.shards, "\n")
                                         : "";
  // Kernels with equal instructions may go through tensors of different shapes.
  if (kernel.sweep) text += str("  rows: ", kernel.sweep->rows, " for ", kernel.sweep->per_shards, " shards\n");
  for (size_t k = 0; k < kernel.locals.size(); ++k)
    text += str("  own slot", kernel.slots + k, ": ", kernel.locals[k].text(), "\n");
  for (const auto& [slot, buffer] : kernel.own_slots) text += str("  own slot", slot, ": as b", buffer, "\n");
  return text + FunctionPrinter(kernel, false).run();
}

std::string print(const Program& program) {
  std::string text;
  for (size_t id = 0; id < program.kernels.size(); ++id) text += str("kernel", id, ":\n", print(program.kernels[id]));
  for (size_t k = 0; k < program.formulas.size(); ++k)
    text += str(Size::symbol(program.symbol_count + k), " = ", program.formulas[k], "\n");
  text += str("program, with an arena of ", program.arena_bytes, " bytes:\n");
  std::set<Slot> used;
  for_each_instruction(program.entry, program.entry.body, [&](Reg, const Instruction& instruction) {
    for (const Slot slot : slots_of(instruction)) used.insert(slot);
  });
  for (Slot id = 0; id < std::ssize(program.buffers); ++id) {
    const Buffer& buffer = program.buffers[id];
    if (!used.contains(id) && buffer.space != Space::Caller && buffer.space != Space::Local) continue;
    text += str("  allocate b", id, ": ", buffer.type.text(), " in ", location_text(buffer), "\n");
  }
  return text + FunctionPrinter(program.entry, true).run();
}

}  // namespace tx::loop
