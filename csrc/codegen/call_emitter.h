// Where the buffers of one function are, and its calls of kernels and of the runtime.
#pragma once

#include <span>
#include <utility>

#include "codegen/size_table.h"
#include "loop/program.h"

namespace tx::codegen {

// After its slots, a kernel's table has the services if it is outlined, then the sizes if it needs them, then its
// arguments.
inline bool takes_sizes(const loop::Program& program, const loop::Function& kernel) {
  return program.symbol_count > 0 && (kernel.is_outlined || uses_sizes(kernel));
}

class CallEmitter {
 public:
  CallEmitter(FunctionWriter& out, SizeTable& sizes, const loop::Program& program, const loop::Function& function);

  std::string pointer(loop::Slot slot);
  std::vector<std::string> pointers(const std::vector<loop::Slot>& slots);
  // Returns what was set before, which may be empty.
  std::string set_pointer(loop::Slot slot, std::string name) { return std::exchange(pointers_[slot], std::move(name)); }

  // Each returns the cycles that it takes, as far as they are known here.
  int64_t emit(const loop::Call& call, const std::vector<Operand>& operands);
  int64_t emit_table(std::span<const loop::Reg> launches);
  // Whether it can be one of a run of launches that are a table, which costs LLVM next to nothing.
  bool fits_in_table(const loop::Instruction& instruction) const;

  // `table` has where the ring's buffers are now, then where they belong.
  void undo_rotation(const loop::Rotation& rotation, const std::vector<std::string>& table);
  void finish();
  // Before any instruction of the entry.
  void prepare_inspections();

 private:
  void fill_table(const std::vector<std::string>& names);
  std::string define_words(const Sizes& words);
  int64_t emit(const loop::Launch& launch, const std::vector<Operand>& operands);
  int64_t emit(const loop::Inspect& inspect);
  int64_t emit(const loop::HostCall& call);
  int64_t emit(const loop::Ordering& ordering);
  int64_t emit(const loop::MatrixProduct& product);
  int64_t emit(const loop::AtenCall& call);
  int64_t emit(const loop::Tile& tile);
  int64_t emit(const loop::StreamedLaunch& launch);

  FunctionWriter& out_;
  SizeTable& sizes_;
  const loop::Program& program_;
  const loop::Function& function_;
  std::vector<std::string> pointers_;  // empty for a buffer of the entry that is found anew at each use
  std::string guarded_buffers_;
  size_t table_size_ = 0;  // %outgoing passes pointers to kernels and services
};

}  // namespace tx::codegen
