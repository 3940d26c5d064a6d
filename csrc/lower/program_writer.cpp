#include "lower/program_writer.h"

#include "ir/builder.h"
#include "kernel/printer.h"
#include "lower/fusion.h"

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

BufferId ProgramWriter::allocate(const Type& type, const Limits& limits, const ValueMap<Place>& places) {
  // The strides stay those of the bounds, so the memory runs from the first element to the last that counts.
  Builder builder;
  const auto integer = [&](int64_t number) { return builder.constant(number, DType::Int64); };
  const Ints strides = dense_strides(type.shape);
  Value elements = integer(1);
  for (size_t dim = 0; dim < limits.size(); ++dim) {
    const Value count = limits[dim].node ? builder.emit(Op::Max, {limits[dim], integer(1)}) : integer(type.shape[dim]);
    const Value reach = builder.emit(Op::Mul, {builder.emit(Op::Sub, {count, integer(1)}), integer(strides[dim])});
    elements = builder.emit(Op::Add, {elements, reach});
  }
  const BufferId size = temporary(elements.type(), true);
  launch({elements, {size}}, places, true);
  program_.buffers.push_back({Space::Heap, type});
  const BufferId buffer = static_cast<BufferId>(program_.buffers.size()) - 1;
  append(Allocate{buffer, size});
  return buffer;
}

BufferId ProgramWriter::local(const Type& type, int64_t used_bytes, std::string label) {
  const int64_t in_l1 = layout::local_bytes(type);
  program_.buffers.push_back({Space::Local, type, 0, in_l1 ? in_l1 : used_bytes, in_l1 > 0, std::move(label)});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

void ProgramWriter::count_as_local(BufferId id, int64_t bytes, std::string label) {
  Buffer& buffer = program_.buffers[id];
  if (bytes <= buffer.local_bytes) return;
  buffer.local_bytes = bytes;
  buffer.is_in_l1 = true;
  buffer.label = std::move(label);
}

int ProgramWriter::add(Kernel kernel) {
  const auto [entry, is_new] = kernel_ids_.emplace(print(kernel), program_.kernels.size());
  if (is_new) program_.kernels.push_back(std::move(kernel));
  return entry->second;
}

Launch ProgramWriter::prepare(const Nest& nest, const ValueMap<Place>& places) {
  auto [kernel, buffers] = build_kernel(nest, places, target_);
  return {add(std::move(kernel)), std::move(buffers)};
}

void ProgramWriter::launch(const Nest& nest, const ValueMap<Place>& places, bool is_in_loop) {
  if (nest.value.type().elements() == 0) return;
  auto [kernel, buffers] = build_kernel(nest, places, target_);
  const bool is_inlined =
      kernel.is_fully_unrolled &&
      (is_in_loop || nest.value.type().elements() == 1 || buffer(buffers[0]).space == Space::Registers) &&
      inlined_instructions_ < kMaxInlinedInstructions;
  if (is_inlined) inlined_instructions_ += std::ssize(kernel.instructions);
  append(Launch{add(std::move(kernel)), std::move(buffers), is_inlined});
}

Block ProgramWriter::close_block() {
  Block block = std::move(open_.back());
  open_.pop_back();
  for (size_t k = 0; k < block.size(); ++k) {
    if (const auto* allocated = std::get_if<Allocate>(&block[k])) block.push_back(Free{allocated->buffer});
  }
  return block;
}

Program ProgramWriter::finish() {
  program_.body = close_block();
  return std::move(program_);
}

}  // namespace tx::kernel
