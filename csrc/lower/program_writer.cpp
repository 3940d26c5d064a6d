#include "lower/program_writer.h"

#include "ir/builder.h"
#include "loop/copier.h"
#include "loop/printer.h"
#include "lower/fusion.h"

namespace tx::loop {
namespace {

// Writes a kernel into its caller.
class Inliner : public Copier {
 public:
  Inliner(const Function& kernel, FunctionBuilder& caller, const std::vector<BufferId>& buffers)
      : Copier(kernel, caller), buffers_(buffers) {}

 private:
  Slot slot_for(Slot slot) override { return buffers_[slot]; }

  Reg copy(Reg reg) override {
    const Code code = from_.at(reg).code;
    return code == Code::ShardBegin ? builder_.constant(0)
           : code == Code::ShardEnd ? builder_.constant(from_.shards)
                                    : Copier::copy(reg);
  }

  const std::vector<BufferId>& buffers_;
};

}  // namespace

BufferId ProgramWriter::caller_buffer(const Type& type, int64_t position) {
  program_.buffers.push_back({Space::Caller, type, position});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

BufferId ProgramWriter::temporary(const Type& type, bool is_in_loop) {
  const bool in_registers = (type.elements() == 1 || (is_in_loop && cost::is_small(type))) &&
                            register_bytes_ + type.usual_bytes() <= cost::kMostStackBytes;
  if (in_registers) register_bytes_ += type.bytes();
  program_.buffers.push_back({in_registers ? Space::Registers : Space::Arena, type});
  return static_cast<BufferId>(program_.buffers.size()) - 1;
}

BufferId ProgramWriter::allocate(const Type& type, const Limits& limits, const ValueMap<Place>& places) {
  // The strides stay those of the bounds, so the memory runs from the first element to the last that counts.
  Builder builder;
  const auto integer = [&](const Size& size) { return builder.integer(size); };
  const Sizes strides = dense_strides(type.shape);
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
  entry.ordered({.code = Code::Allocate,
                 .dtype = type.dtype,
                 .operands = {entry.load(size, DType::Int64, {}, {}, kNone, true)},
                 .slot = buffer});
  allocated_.push_back(buffer);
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

int ProgramWriter::add(Function kernel) {
  const auto [entry, is_new] = kernel_ids_.emplace(print(kernel), program_.kernels.size());
  if (is_new) program_.kernels.push_back(std::move(kernel));
  return entry->second;
}

Launch ProgramWriter::prepare(const Nest& nest, const ValueMap<Place>& places) {
  auto [kernel, buffers] = build_kernel(nest, places, target_);
  if (uses_sizes(kernel)) throw NeedsFixedSize("it has a stream");
  return {add(std::move(kernel)), std::move(buffers)};
}

void ProgramWriter::launch(const Nest& nest, const ValueMap<Place>& places, bool is_in_loop) {
  if (nest.value.type().elements() == 0) return;
  Target target = target_;
  // Each register will be one for each copy of the loop's body.
  if (is_in_lanes) target.vector_bytes = 1, target.vector_registers /= cost::kChains;
  auto [kernel, buffers] = build_kernel(nest, places, target);
  const bool is_inlined =
      kernel.is_fully_unrolled &&
      (is_in_loop || nest.value.type().elements() == 1 || buffer(buffers[0]).space == Space::Registers) &&
      inlined_instructions_ < cost::kMostInlinedInstructions;
  if (is_inlined || is_in_lanes) {
    inlined_instructions_ += std::ssize(kernel.instructions);
    return Inliner(kernel, entry, buffers).copy_block(kernel.body);
  }
  const Reg cycles = cycles_of(nest, kernel, places);
  const std::vector<Reg> sizes =
      cycles == kNone ? std::vector<Reg>{} : std::vector{entry.constant(kernel.shards), cycles};
  append(Launch{add(std::move(kernel)), std::move(buffers)}, sizes);
}

// Of a kernel whose lengths only the running program knows. Its own estimate takes a loop that ends early to be half as
// long as its bound.
Reg ProgramWriter::cycles_of(const Nest& nest, const Function& kernel, const ValueMap<Place>& places) {
  const Shape& extents = nest.reduction ? nest.reduction->operands[0].shape() : nest.value.shape();
  const auto real = [&](double number) { return entry.constant(bits_of(number, DType::Float64), DType::Float64); };
  Reg cycles = kNone;
  for (size_t dim = 0; dim < extents.size(); ++dim) {
    const bool is_limited = dim < nest.limits.size() && nest.limits[dim].node;
    if (!is_limited && !extents[dim].is_symbolic()) continue;
    const Reg length = entry.apply(
        Op::Convert, {is_limited ? load(nest.limits[dim], places) : entry.integer(extents[dim])}, DType::Float64);
    const Reg before = cycles == kNone ? real(static_cast<double>(kernel.cycles)) : cycles;
    cycles = entry.apply(
        Op::Mul,
        entry.apply(Op::Mul, before, real((is_limited ? 2.0 : 1.0) / static_cast<double>(extents[dim].usual()))),
        length);
  }
  return cycles == kNone ? kNone : entry.apply(Op::Convert, {cycles}, DType::Int64);
}

void ProgramWriter::append(Call call, std::vector<Reg> operands) {
  entry.ordered({.code = Code::Call, .operands = std::move(operands), .call = std::make_shared<Call>(std::move(call))});
}

Reg ProgramWriter::load(const Value& scalar, const ValueMap<Place>& places) {
  if (scalar.op() == Op::Constant) return entry.constant(scalar.as<attr::Constant>().bits, scalar.dtype());
  if (scalar.op() == Op::Size) return entry.integer(scalar.as<attr::Formula>().size);
  const Place& place = places.at(scalar);
  return entry.load(place.buffer, scalar.dtype(), {place.offset}, {}, kNone, true);
}

void ProgramWriter::scoped(const std::function<void()>& write) {
  const size_t before = allocated_.size();
  write();
  for (; allocated_.size() > before; allocated_.pop_back())
    entry.ordered({.code = Code::Free, .slot = allocated_.back()});
}

Program ProgramWriter::finish() {
  program_.entry = entry.finish();
  return std::move(program_);
}

}  // namespace tx::loop
