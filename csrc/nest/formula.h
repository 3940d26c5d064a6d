// Tensors, and the formulas that give their elements.
#pragma once

#include <set>

#include "ir/op_table.h"
#include "ir/type.h"
#include "nest/integers.h"

namespace tx::nest {

struct Tensor {
  int64_t id;
  std::string name;
  DType dtype;
  std::vector<std::optional<Expr>> shape;  // an empty extent has no end
};

TensorPtr new_tensor(std::string name, DType dtype, std::vector<std::optional<Expr>> shape);

struct Formula;
using FormulaPtr = std::shared_ptr<const Formula>;

enum class FormulaKind : uint8_t {
  Constant,  // bits
  Index,     // indices[0], as an int64
  Load,      // tensor, indices
  Apply,     // op, operands
  Reduce,    // combines operands[0] with op over the loop. In a nest it has become a loop and a Total.
  Total,     // name: the result of a loop that reduces
};

// Immutable, and shared wherever it is used twice.
struct Formula {
  FormulaKind kind;
  DType dtype;
  Bits bits = 0;
  Op op = Op::Copy;
  std::vector<FormulaPtr> operands;
  TensorPtr tensor;
  Exprs indices;
  bool is_checked_late = false;  // of a Load: that it is in range is found out only as the nest runs
  Loop loop;
  std::string name;

  // Filled in by `finish`.
  std::set<Expr> free_variables;
  int depth = 0;
};

FormulaPtr finish(Formula formula);

// Visits each distinct part once, operands first.
void for_each_part(const FormulaPtr& formula, const std::function<void(const FormulaPtr&)>& visit);

}  // namespace tx::nest
