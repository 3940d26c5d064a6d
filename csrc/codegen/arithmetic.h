// The elementwise ops as LLVM instructions. None gives poison or traps, whatever its operands are.
#pragma once

#include "codegen/llvm_writer.h"
#include "ir/op_table.h"

namespace tx::codegen {

Operand apply(FunctionWriter& out, Op op, const std::vector<Operand>& operands, DType result);

// Calls an LLVM intrinsic that is overloaded on, and returns, the type of its first operand.
Operand intrinsic(FunctionWriter& out, const std::string& name, const std::vector<Operand>& operands);
Operand instruction(FunctionWriter& out, const std::string& name, const Operand& left, const Operand& right);
Operand compare(FunctionWriter& out, const std::string& predicate, const Operand& left, const Operand& right);
Operand select(FunctionWriter& out, const Operand& mask, const Operand& on_true, const Operand& on_false);
Operand cast(FunctionWriter& out, const std::string& name, const Operand& value, DType dtype);

Operand splat(FunctionWriter& out, const Operand& scalar, int lanes);
Operand lane_of(FunctionWriter& out, const Operand& vector, int lane);
Operand combine_lanes(FunctionWriter& out, Op combiner, Operand vector);
// Calls a scalar function for each lane.
Operand for_each_lane(FunctionWriter& out, const std::string& function, const std::vector<Operand>& operands,
                      bool is_external);

}  // namespace tx::codegen
