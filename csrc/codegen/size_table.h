// The sizes that a program's code reads. One function computes them all from the symbols, once for a run.
#pragma once

#include "codegen/llvm_writer.h"
#include "loop/program.h"

namespace tx::codegen {

class SizeTable {
 public:
  explicit SizeTable(const loop::Program& program);

  // An i64. The function must have the table as %sizes.
  std::string value_of(FunctionWriter& out, const Size& size);
  // A pointer to their values, which lie side by side.
  std::string address_of(FunctionWriter& out, const Sizes& sizes);
  // Makes %sizes, on the stack.
  static void fill(FunctionWriter& out, const std::string& symbols);
  // Defines what `fill` calls, and `i64 @arena_bytes(ptr %symbols)`. No size may be added afterwards.
  void finish(ModuleWriter& module);

 private:
  const loop::Program& program_;
  Sizes entries_;  // after those of the symbols
  std::map<std::pair<const void*, int64_t>, int64_t> positions_;
};

// Defines `void name(symbols, sizes)`, which stores the symbols and then each formula. One may use those before it.
void define_formulas(ModuleWriter& module, const std::string& name, const Sizes& entries, int64_t symbol_count);

}  // namespace tx::codegen
