#include "kernel/printer.h"

#include "support/error.h"

namespace tx::kernel {
namespace {

std::string operand_text(const Kernel& kernel, Reg reg) {
  const Instruction& instruction = kernel.instructions[reg];
  if (instruction.code != Code::Constant) return "r" + std::to_string(reg);
  const std::string number = scalar_text(instruction.number, instruction.dtype);
  return instruction.dtype == DType::Int64 ? number : str(name_of(instruction.dtype), "(", number, ")");
}

std::string address_text(const Kernel& kernel, const Instruction& access) {
  std::string text = str("slot", access.slot, "[", operand_text(kernel, access.operands[0]));
  if (access.number) text += " + " + std::to_string(access.number);
  if (access.lanes > 1) text += str(" + ", access.stride, " * lane, lane < ", access.active);
  return text + "]";
}

std::string expression_text(const Kernel& kernel, const Instruction& instruction) {
  const std::string operands = join(instruction.operands, [&](Reg reg) { return operand_text(kernel, reg); });
  switch (instruction.code) {
    case Code::ShardBegin: return "shard_begin";
    case Code::ShardEnd: return "shard_end";
    case Code::Lanes: return "lane";
    case Code::Splat: return "splat(" + operands + ")";
    case Code::Apply: return std::string(name_of(instruction.op)) + "(" + operands + ")";
    case Code::Across: return str("across_lanes(", name_of(instruction.op), ", ", operands, ")");
    case Code::Variable: return "variable(" + operands + ")";
    case Code::Load:
      return address_text(kernel, instruction) +
             (instruction.operands.size() > 1 ? " where " + operand_text(kernel, instruction.operands[1]) : "");
    default: return "read(" + operands + ")";
  }
}

void print_instructions(const Kernel& kernel, const std::vector<Reg>& body, const std::string& indent,
                        std::string& text) {
  for (const Reg reg : body) {
    const Instruction& instruction = kernel.instructions[reg];
    const auto operand = [&](size_t k) { return operand_text(kernel, instruction.operands[k]); };
    if (instruction.code == Code::Constant) continue;
    text += indent;
    if (instruction.code == Code::For) {
      text += str("for r", reg, " in [", operand(0), ", ", operand(1), "):\n");
      print_instructions(kernel, instruction.body, indent + "  ", text);
    } else if (instruction.code == Code::Store) {
      text += address_text(kernel, instruction) + " = " + operand(1);
      text += instruction.operands.size() > 2 ? " where " + operand(2) + "\n" : "\n";
    } else if (instruction.code == Code::Require) {
      text += str("require ", operand(0), ", or fail ", instruction.number, " with ", operand(1), "\n");
    } else if (instruction.code == Code::Allocate) {
      text += str("allocate slot", instruction.slot, ": ", name_of(instruction.dtype), "[", operand(0), "]\n");
    } else if (instruction.code == Code::Free) {
      text += str("free slot", instruction.slot, "\n");
    } else if (instruction.code == Code::Poll) {
      text += "poll\n";
    } else if (instruction.code == Code::Write) {
      text += operand(0) + " <- " + operand(1) + "\n";
    } else {
      text += "r" + std::to_string(reg) + ": " + std::string(name_of(instruction.dtype));
      if (instruction.lanes > 1) text += "x" + std::to_string(instruction.lanes);
      text += " = " + expression_text(kernel, instruction) + "\n";
    }
  }
}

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

void print_block(const Block& block, const std::string& indent, std::string& text) {
  const std::string inner = indent + "  ";
  for (const Statement& statement : block) {
    text += indent;
    match(
        statement,
        [&](const Launch& launch) {
          text += str(launch.is_inlined ? "inline" : "launch", " kernel", launch.kernel, "(", names(launch.buffers),
                      ")", launch.shared_cycles ? " on threads\n" : "\n");
        },
        [&](const Loop& loop) {
          text += "loop:\n";
          print_block(loop.condition, inner, text);
          text += str(inner, "leave unless b", loop.flag, "\n");
          print_block(loop.body, inner, text);
          for (const Rotation& rotation : loop.rotations) text += str(inner, "rotate ", names(rotation.ring), "\n");
        },
        [&](const Branch& branch) {
          text += str("if b", branch.flag, ":\n");
          print_block(branch.on_true, inner, text);
          text += indent + "else:\n";
          print_block(branch.on_false, inner, text);
        },
        [&](const Check& check) { text += str("check b", check.flag, "\n"); },
        [&](const Allocate& allocate) { text += str("allocate b", allocate.buffer, "[b", allocate.elements, "]\n"); },
        [&](const Free& free) { text += str("free b", free.buffer, "\n"); },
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
}

}  // namespace

std::string print(const Kernel& kernel) {
  std::string text = kernel.shards > 1 ? str("  shards: ", kernel.shards, "\n") : "";
  if (kernel.shards_slot != kNone) text += str("  shards: slot", kernel.shards_slot, "[0]\n");
  print_instructions(kernel, kernel.body, "  ", text);
  return text;
}

std::string print(const Program& program) {
  std::string text;
  for (size_t id = 0; id < program.kernels.size(); ++id) text += str("kernel", id, ":\n", print(program.kernels[id]));
  text += str("program, with an arena of ", program.arena_bytes, " bytes:\n");
  for (size_t id = 0; id < program.buffers.size(); ++id) {
    const Buffer& buffer = program.buffers[id];
    text += str("  allocate b", id, ": ", buffer.type.text(), " in ", location_text(buffer), "\n");
  }
  print_block(program.body, "  ", text);
  return text;
}

}  // namespace tx::kernel
