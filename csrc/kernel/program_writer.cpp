#include "kernel/program_writer.h"

#include "kernel/fusion.h"
#include "kernel/printer.h"

namespace tx::kernel {
namespace {

// These bound the entry function's stack frame, and the time that LLVM spends on it.
constexpr int64_t kMaxRegisterBytes = 32 << 10;
constexpr int64_t kMaxInlinedInstructions = 20000;

}  // namespace

BufferId ProgramWriter::caller_buffer(const Type& type, int64_t position) {
  program_.buffers.push_back({Space::Caller, type, position});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

BufferId ProgramWriter::temporary(const Type& type, bool is_in_loop) {
  const bool in_registers = (type.elements() == 1 || (is_in_loop && type.bytes() <= kSmallBytes)) &&
                            register_bytes_ + type.bytes() <= kMaxRegisterBytes;
  if (in_registers) register_bytes_ += type.bytes();
  program_.buffers.push_back({in_registers ? Space::Registers : Space::Arena, type});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

void ProgramWriter::launch(const Nest& nest, const ValueMap<Place>& places, bool is_in_loop) {
  if (nest.value.type().elements() == 0) return;
  auto [kernel, buffers] = build_kernel(nest, places, target_);
  const bool is_inlined =
      kernel.is_straight &&
      (is_in_loop || nest.value.type().elements() == 1 || buffer(buffers[0]).space == Space::Registers) &&
      inlined_instructions_ < kMaxInlinedInstructions;
  if (is_inlined) inlined_instructions_ += std::ssize(kernel.instructions);
  const auto [entry, is_new] = kernel_ids_.emplace(print(kernel), program_.kernels.size());
  if (is_new) program_.kernels.push_back(std::move(kernel));
  append(Launch{entry->second, std::move(buffers), is_inlined});
}

Block ProgramWriter::close_block() {
  Block block = std::move(open_.back());
  open_.pop_back();
  return block;
}

Program ProgramWriter::finish() {
  program_.body = close_block();
  return std::move(program_);
}

}  // namespace tx::kernel
