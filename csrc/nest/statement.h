// A loop nest as statements over symbolic integers: the level at which allocations are placed.
#pragma once

#include <variant>

#include "nest/formula.h"

namespace tx::nest {

enum class Memory : uint8_t {
  Ordinary,
  Local,  // each thread's scratch, which has a small capacity and cannot be allocated while running
};

inline const char* name_of(Memory memory) { return memory == Memory::Local ? "l1" : "dram"; }

struct Statement;
using Block = std::vector<Statement>;

// After each step's body, `term` is combined into `total`, which can be read for the rest of the block.
struct Reduction {
  FormulaPtr total, term;
  Op combiner;
};

struct For {
  Loop loop;
  Block body;
  bool is_parallel = false;
  std::optional<Reduction> reduction;
};

// The tensor has memory for the rest of the block: as many elements as the product of the extents.
struct Allocate {
  TensorPtr tensor;
  Memory memory;
  Exprs extents;
  bool is_on_heap = false;  // made when the statement runs, and not reserved beforehand
};

// For the rest of the block, the tensor's memory holds this box of it, densely. What it held before is lost.
struct Window {
  TensorPtr tensor;
  Exprs origin, extents;
};

struct Store {
  TensorPtr tensor;
  Exprs indices;
  FormulaPtr value;
};

// Ends the run unless the index is in range for that dimension of the tensor.
struct Check {
  TensorPtr tensor;
  size_t dim;
  Expr index;
};

struct Statement : std::variant<For, Allocate, Window, Store, Check> {
  using variant::variant;
};

struct Nest {
  Exprs sizes;
  std::vector<TensorPtr> inputs, outputs;
  Block body;
};

// The formula that a statement stores or reduces, or null.
FormulaPtr formula_of(const Statement& statement);
// The integers in a statement and in its formula, but not in its body.
Exprs exprs_of(const Statement& statement);

// Visits the statements in order, a loop before its body. `loops` are those that the statement's formula is
// computed in, so they end with the statement's own.
using StatementVisitor = std::function<void(const Statement&, const Loops& loops)>;
void for_each_statement(const Statement& statement, const StatementVisitor& visit, Loops loops = {});
void for_each_load(const Statement& statement, const std::function<void(const Formula&, const Loops&)>& visit);
bool has_parallel_loop(const Statement& statement);

}  // namespace tx::nest
