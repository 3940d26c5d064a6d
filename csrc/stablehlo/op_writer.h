// Writes ops in MLIR's generic form, which is the same for all and does not change between versions.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace tx::stablehlo {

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

 protected:
  std::string text_, indent_;
  Location location_;  // given to each op

 private:
  int next_name_ = 0;
};

}  // namespace tx::stablehlo
