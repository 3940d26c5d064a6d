// Writes ops in MLIR's generic form, which is the same for all and does not change between versions.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace tx::stablehlo {

inline const Type kWord{DType::Int64, {}};

struct Name {
  std::string text;
  Type type;
};
using Names = std::vector<Name>;

std::string texts(const Names& names);
std::vector<Type> types(const Names& names);
std::string declared(const Names& names);  // as parameters

class OpWriter {
 public:
  using RegionWriter = std::function<void()>;

  Names fresh(const std::vector<Type>& types);
  Names write(const std::string& op, const Names& operands, const std::vector<Type>& results,
              const std::string& attributes = "", const std::vector<RegionWriter>& regions = {});
  // An op of StableHLO, by its short name, that has one result.
  Name write_one(const std::string& op, const Names& operands, const Type& result, const std::string& attributes = "",
                 const std::vector<RegionWriter>& regions = {});
  Names start_block(const std::vector<Type>& types);
  void terminate(const char* op, const Names& results) { write(op, results, {}); }

  Name constant(Bits bits, DType dtype);
  Name compare(const char* direction, const Names& operands);

  // An int64 scalar, and a vector of them.
  Name size(const Size& size);
  Name vector_of(const Names& scalars);
  Name vector_of(const Sizes& sizes);
  // Each has a dynamic form, for a type with formulas.
  Name iota(const Type& type, int64_t dim);
  Name reshape(const Name& operand, const Type& type);
  Name broadcast(const Name& operand, const Type& type, const Ints& dims);

  // The attribute of a product whose operands have this dtype.
  std::string precision_config(DType dtype) const;

 protected:
  std::string precision_;  // for float32

  // Reads the symbols from the dimensions of a function's parameters.
  void bind_symbols(const Names& parameters, int64_t count);

  std::string text_, indent_;
  Location location_;  // given to each op

 private:
  int next_name_ = 0;
  Names symbols_;
};

}  // namespace tx::stablehlo
