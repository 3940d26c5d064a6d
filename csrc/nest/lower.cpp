#include "nest/lower.h"

#include "nest/frame.h"
#include "nest/write_kernel.h"

namespace tx::nest {
namespace {

using kernel::BufferId;
using kernel::Space;

class Lowering {
 public:
  LoweredNest run(const PlacedNest& placed, const Target& target) {
    Surroundings around{placed, target, add_buffer(Space::Caller, {DType::Int64, {Frame(placed).length()}}),
                        add_buffer(Space::Arena, {DType::UInt8})};
    int64_t pointer = 0;
    for (const auto* tensors : {&placed.nest->inputs, &placed.nest->outputs}) {
      for (const TensorPtr& tensor : *tensors) {
        around.own_memory[tensor] = add_buffer(Space::Caller, {tensor->dtype}, ++pointer);
      }
    }
    for (const PlacedBuffer& buffer : placed.buffers) {
      if (buffer.is_on_heap) around.own_memory[buffer.tensor] = add_buffer(Space::Heap, {buffer.tensor->dtype});
    }
    result_.program.body = lower(placed.nest->body, around);
    return std::move(result_);
  }

 private:
  // A shape that only the frame knows is left out.
  BufferId add_buffer(Space space, Type type, int64_t offset = 0) {
    result_.program.buffers.push_back({space, std::move(type), offset});
    return static_cast<BufferId>(result_.program.buffers.size()) - 1;
  }

  kernel::Launch launch(WrittenKernel written, bool is_inlined = false) {
    result_.program.kernels.push_back(std::move(written.kernel));
    return {static_cast<int>(result_.program.kernels.size()) - 1, std::move(written.buffers), is_inlined};
  }

  kernel::Block lower(const Block& block, Surroundings around) {
    kernel::Block lowered, frees;
    for (const Statement& statement : block) {
      const auto* loop = std::get_if<For>(&statement);
      if (const auto* window = std::get_if<Window>(&statement)) {
        around.windows.push_back(*window);
      } else if (const auto* allocate = std::get_if<Allocate>(&statement)) {
        if (!allocate->is_on_heap) continue;
        const BufferId buffer = around.own_memory.at(allocate->tensor);
        const BufferId elements = add_buffer(Space::Registers, {DType::Int64});
        lowered.push_back(launch(write_heap_size(elements, *allocate, around, result_.failures), true));
        lowered.push_back(kernel::Allocate{buffer, elements});
        frees.push_back(kernel::Free{buffer});
      } else if (loop && !loop->is_parallel && has_parallel_loop(statement)) {
        lower_around_parallel_loop(*loop, around, lowered);
      } else {
        if (loop && loop->reduction) {
          around.totals[loop->reduction->total] = add_buffer(Space::Registers, {loop->reduction->total->dtype});
        }
        lowered.push_back(launch(write_statement(statement, around, result_.failures)));
      }
    }
    lowered.insert(lowered.end(), frees.rbegin(), frees.rend());
    return lowered;
  }

  void lower_around_parallel_loop(const For& loop, Surroundings around, kernel::Block& lowered) {
    const BufferId counter = add_buffer(Space::Registers, {DType::Int64});
    const BufferId flag = add_buffer(Space::Registers, {DType::Bool});
    lowered.push_back(launch(write_integer(counter, loop.loop.begin, around, result_.failures), true));
    around.counters[loop.loop.variable] = counter;
    kernel::Block condition = {launch(write_loop_test(flag, loop.loop, around, result_.failures), true)};
    kernel::Block body = lower(loop.body, around);
    body.push_back(launch(write_integer(counter, loop.loop.variable + 1, around, result_.failures), true));
    lowered.push_back(kernel::Loop{std::move(condition), flag, std::move(body)});
  }

  LoweredNest result_;
};

}  // namespace

LoweredNest lower(const PlacedNest& placed, const Target& target) { return Lowering().run(placed, target); }

}  // namespace tx::nest
