#include "codegen/size_table.h"

#include "ir/size_arithmetic.h"

namespace tx::codegen {
namespace {

std::string entry_at(FunctionWriter& out, int64_t position) {
  return out.assign(str("getelementptr i64, ptr %sizes, i64 ", position));
}

// It saturates, so that an arena which no memory could hold is refused and does not wrap to a small one.
struct FormulaWriter {
  FunctionWriter& out;
  std::vector<std::string> values;  // of the entries so far

  std::string constant(int64_t number) const { return str(number); }
  std::string symbol(int64_t number) const { return values.at(number); }
  std::string apply(Op op, const std::string& left, const std::string& right) {
    if (op == Op::Div) return out.assign("sdiv i64 " + left + ", " + right);
    FunctionWriter::Arguments arguments = {{"i64", left}, {"i64", right}};
    if (op == Op::Mul) arguments.emplace_back("i32", "0");
    const char* name = op == Op::Mul ? "smul.fix.sat" : op == Op::Add ? "sadd.sat" : op == Op::Max ? "smax" : "smin";
    return out.call("i64", str("llvm.", name, ".i64"), arguments);
  }
};

}  // namespace

SizeTable::SizeTable(const loop::Program& program) : program_(program), entries_(program.formulas) {
  for (int64_t k = 0; k < program.symbol_count + std::ssize(entries_); ++k) positions_[Size::symbol(k).key()] = k;
}

std::string SizeTable::value_of(FunctionWriter& out, const Size& size) {
  if (!size.is_symbolic()) return size.text();
  const auto [entry, is_new] = positions_.emplace(size.key(), program_.symbol_count + std::ssize(entries_));
  if (is_new) entries_.push_back(size);
  return out.assign("load i64, ptr " + entry_at(out, entry->second));
}

std::string SizeTable::address_of(FunctionWriter& out, const Sizes& sizes) {
  entries_.insert(entries_.end(), sizes.begin(), sizes.end());
  return entry_at(out, program_.symbol_count + std::ssize(entries_) - std::ssize(sizes));
}

void SizeTable::fill(FunctionWriter& out, const std::string& symbols) {
  out.allocate("%size_table", 8, "%sizes");
  out.line("call void @compute_sizes(ptr " + symbols + ", ptr %sizes)");
}

void SizeTable::finish(ModuleWriter& module) {
  FunctionWriter measure(module);
  fill(measure, "%symbols");
  measure.line("ret i64 " + value_of(measure, program_.arena_bytes));
  measure.finish("i64 @arena_bytes(ptr %symbols)", "", /*has_vectors=*/false);
  define_formulas(module, "@compute_sizes", entries_, program_.symbol_count);
  module.define_type(str("%size_table = type [", program_.symbol_count + entries_.size(), " x i64]\n"));
}

void define_formulas(ModuleWriter& module, const std::string& name, const Sizes& entries, int64_t symbol_count) {
  FunctionWriter out(module);
  FormulaWriter formulas{out};
  for (int64_t k = 0; k < symbol_count; ++k)
    formulas.values.push_back(
        out.assign("load i64, ptr " + out.assign(str("getelementptr i64, ptr %symbols, i64 ", k))));
  std::map<std::pair<const void*, int64_t>, std::string> written;
  for (const Size& size : entries) {
    std::string& value = written[size.key()];
    if (value.empty()) value = write_formula(size.expr(), formulas);
    formulas.values.push_back(value);
  }
  for (size_t k = 0; k < formulas.values.size(); ++k)
    out.line("store i64 " + formulas.values[k] + ", ptr " + entry_at(out, k));
  out.line("ret void");
  out.finish("internal void " + name + "(ptr %symbols, ptr %sizes)", "noinline optnone", /*has_vectors=*/false);
}

}  // namespace tx::codegen
