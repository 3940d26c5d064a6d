// Writes a statement of a nest as one kernel.
#pragma once

#include "nest/lower.h"

namespace tx::nest {

// What a kernel finds in place when it starts.
struct Surroundings {
  const PlacedNest& placed;
  const Target& target;
  kernel::BufferId frame, arena;
  std::map<TensorPtr, kernel::BufferId> own_memory;  // of inputs, outputs and buffers on the heap
  std::vector<Window> windows;
  // Scalars that pass from kernel to kernel.
  std::map<Expr, kernel::BufferId> counters;
  std::map<FormulaPtr, kernel::BufferId> totals;
};

struct WrittenKernel {
  kernel::Kernel kernel;
  std::vector<kernel::BufferId> buffers;  // by slot
};

// Each adds to `failures` the checks that its kernel makes.
WrittenKernel write_statement(const Statement& statement, const Surroundings& around,
                              std::vector<std::string>& failures);
// Stores an int64.
WrittenKernel write_integer(kernel::BufferId result, const Expr& value, const Surroundings& around,
                            std::vector<std::string>& failures);
// Stores whether the loop's counter is still in its range.
WrittenKernel write_loop_test(kernel::BufferId result, const Loop& loop, const Surroundings& around,
                              std::vector<std::string>& failures);
// Stores the number of elements to ask the heap for.
WrittenKernel write_heap_size(kernel::BufferId result, const Allocate& allocate, const Surroundings& around,
                              std::vector<std::string>& failures);

}  // namespace tx::nest
