#include <map>

#include "ir/cost_model.h"
#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

// By rows. Each entry has the shape of the batch.
using Matrix = std::vector<Values>;

bool has_small_order(const Node& node) {
  constexpr int64_t limit = cost::kSmallOrder;
  const Type &first = node.operands[0].type(), &last = node.operands.back().type();
  if (first.rank() < 2 || last.rank() != first.rank() || first.elements() == 0 ||
      first.shape.back() != first.shape.end()[-2])
    return false;
  return first.shape.back().usual() <= limit && (last.shape.back() * last.shape.end()[-2]).usual() <= limit * limit;
}

class FactorisationInliner : public Rewriter {
 public:
  explicit FactorisationInliner(bool is_standalone) : is_standalone_(is_standalone) {}

 private:
  Value rewrite(const Node& node, Values operands) override {
    // Several results lie end to end, and each is read as one slice.
    if (const auto found = results_.find(node.op == Op::Slice ? node.operands[0].node.get() : nullptr);
        found != results_.end()) {
      const auto part = found->second.find(node.as<attr::Slice>().starts[0].text());
      if (part != found->second.end() && part->second.type().elements() == node.type().elements())
        return reshaped(part->second, node.type().shape);
    }
    const Values results = node.op == Op::Aten && is_small(node) ? expand(node, operands) : Values{};
    if (results.empty()) return Rewriter::rewrite(node, std::move(operands));
    if (node.as<attr::Aten>().kept.size() == 1) return results[node.as<attr::Aten>().kept[0]];
    Values flat;
    Size start;
    for (const int64_t kept : node.as<attr::Aten>().kept) {
      results_[&node][start.text()] = results[kept];
      flat.push_back(reshaped(results[kept], {results[kept].type().elements()}));
      start += flat.back().shape()[0];
    }
    return builder_.emit<Op::Concat>(std::move(flat), {.dim = 0});
  }

  // A call that is made once costs less than compiling its code.
  bool is_small(const Node& node) const {
    if (is_standalone_) return is_inlined_if_standalone(node);
    if (!has_small_order(node)) return false;
    const Type& first = node.operands[0].type();
    const bool is_in_loop = std::ranges::any_of(enclosing_, [](const Node* outer) { return outer->op == Op::While; });
    return is_in_loop || (first.elements() / first.shape.back() / first.shape.back()).usual() >= cost::kManyMatrices;
  }

  Values expand(const Node& node, const Values& operands) {
    const auto flag = [&](const char* name) {
      return std::ranges::count(node.as<attr::Aten>().arguments, std::string(name) + "=1") > 0;
    };
    const std::string& name = node.as<attr::Aten>().name;
    batch_ = {operands[0].shape().begin(), operands[0].shape().end() - 2};
    dtype_ = operands[0].dtype();
    if (name == "aten::linalg_cholesky_ex") return cholesky(entries_of(operands[0], flag("upper")), flag("upper"));
    if (name == "aten::linalg_lu_factor_ex") return lu_factor(entries_of(operands[0]));
    if (name == "aten::linalg_lu_solve")
      return {
          lu_solve(entries_of(operands[0], flag("adjoint")), operands[1], entries_of(operands[2]), flag("adjoint"))};
    if (name != "aten::linalg_solve_triangular") return {};
    // x a = b is the transpose of a' x' = b'.
    const bool is_turned = !flag("left");
    Matrix x = entries_of(operands[1], is_turned);
    substitute(entries_of(operands[0], is_turned), x, flag("upper") != is_turned, flag("unitriangular"));
    return {joined(x, is_turned)};
  }

  Value reshaped(const Value& value, const Shape& shape) {
    return builder_.emit<Op::Reshape>({value}, {.shape = shape});
  }
  Value apply(Op op, const Value& left, const Value& right) { return builder_.emit(op, {left, right}); }
  Value select(const Value& mask, const Value& on_true, const Value& on_false) {
    return builder_.emit(Op::Select, {mask, on_true, on_false});
  }
  Value number(double value) {
    return builder_.emit<Op::Broadcast>({builder_.constant(bits_of(value, dtype_), dtype_)}, {.shape = batch_});
  }
  Value less_product(const Value& from, const Value& left, const Value& right) {
    return apply(Op::Sub, from, apply(Op::Mul, left, right));
  }

  Shape after_batch(const Shape& extents) const {
    Shape shape = batch_;
    shape.insert(shape.end(), extents.begin(), extents.end());
    return shape;
  }

  Value entry_of(const Value& whole, const Ints& position) {
    attr::Slice part{.shape = after_batch(Shape(position.size(), 1)),
                     .starts = Ints(batch_.size(), 0),
                     .steps = Ints(whole.type().rank(), 1)};
    part.starts.insert(part.starts.end(), position.begin(), position.end());
    return reshaped(builder_.emit(Op::Slice, {whole}, part), batch_);
  }

  Matrix entries_of(const Value& whole, bool is_transposed = false) {
    Matrix matrix(whole.shape().end()[is_transposed ? -1 : -2]);
    for (int64_t row = 0; row < std::ssize(matrix); ++row) {
      for (int64_t column = 0; column < whole.shape().end()[is_transposed ? -2 : -1]; ++column) {
        matrix[row].push_back(entry_of(whole, is_transposed ? Ints{column, row} : Ints{row, column}));
      }
    }
    return matrix;
  }

  // Along the last dimension, of `rank` after the batch.
  Value joined(const Values& entries, size_t rank) {
    Values parts;
    for (const Value& entry : entries) parts.push_back(reshaped(entry, after_batch(Shape(rank, 1))));
    return builder_.emit<Op::Concat>(std::move(parts), {.dim = static_cast<int64_t>(batch_.size() + rank) - 1});
  }

  Value joined(const Matrix& matrix, bool is_transposed) {
    Values rows;
    for (size_t row = 0; row < (is_transposed ? matrix[0].size() : matrix.size()); ++row) {
      Values entries = is_transposed ? Values{} : matrix[row];
      for (size_t column = 0; is_transposed && column < matrix.size(); ++column) entries.push_back(matrix[column][row]);
      rows.push_back(joined(entries, size_t{2}));
    }
    return builder_.emit<Op::Concat>(std::move(rows), {.dim = std::ssize(batch_)});
  }

  // LAPACK's status: the first step that failed, counted from 1.
  Value status_of(const Values& failures) {
    Value status = number(0);
    for (size_t k = failures.size(); k > 0; --k)
      status = select(failures[k - 1], number(static_cast<double>(k)), status);
    return status;
  }

  Values cholesky(Matrix a, bool is_upper) {
    Values failures;
    for (size_t j = 0; j < a.size(); ++j) {
      for (size_t i = j; i < a.size(); ++i) {
        for (size_t k = 0; k < j; ++k) a[i][j] = less_product(a[i][j], a[i][k], a[j][k]);
        if (i == j) failures.push_back(builder_.emit(Op::Not, {apply(Op::Lt, number(0), a[j][j])}));
        a[i][j] = i == j ? builder_.emit(Op::Sqrt, {a[j][j]}) : apply(Op::Div, a[i][j], a[j][j]);
        if (i > j) a[j][i] = number(0);
      }
    }
    return {joined(a, is_upper), status_of(failures)};
  }

  // Exchanges row k with the one that `pivot` names, counted from 1.
  void swap_rows(Matrix& a, size_t k, const Value& pivot, size_t first_candidate) {
    const Values row = a[k];
    for (size_t i = first_candidate; i < a.size(); ++i) {
      if (i == k) continue;
      const Value is_chosen = apply(Op::Eq, pivot, number(static_cast<double>(i + 1)));
      for (size_t j = 0; j < row.size(); ++j) {
        a[k][j] = select(is_chosen, a[i][j], a[k][j]);
        a[i][j] = select(is_chosen, row[j], a[i][j]);
      }
    }
  }

  // The pivot is the first of the largest entries. A column of zeros is left as it is.
  Values lu_factor(Matrix a) {
    Values pivots, failures;
    for (size_t k = 0; k < a.size(); ++k) {
      Value pivot = number(static_cast<double>(k + 1)), largest = builder_.emit(Op::Abs, {a[k][k]});
      for (size_t i = k + 1; i < a.size(); ++i) {
        const Value size = builder_.emit(Op::Abs, {a[i][k]}), is_larger = apply(Op::Lt, largest, size);
        pivot = select(is_larger, number(static_cast<double>(i + 1)), pivot);
        largest = select(is_larger, size, largest);
      }
      swap_rows(a, k, pivots.emplace_back(pivot), k);
      failures.push_back(apply(Op::Eq, a[k][k], number(0)));
      const Value divisor = select(failures.back(), number(1), a[k][k]);
      for (size_t i = k + 1; i < a.size(); ++i) {
        a[i][k] = apply(Op::Div, a[i][k], divisor);
        for (size_t j = k + 1; j < a.size(); ++j) a[i][j] = less_product(a[i][j], a[i][k], a[k][j]);
      }
    }
    return {joined(a, false), joined(pivots, size_t{1}), status_of(failures)};
  }

  void substitute(const Matrix& a, Matrix& x, bool is_upper, bool has_unit_diagonal) {
    const size_t order = a.size();
    const auto at = [&](size_t step) { return is_upper ? order - 1 - step : step; };
    for (size_t step = 0; step < order; ++step) {
      const size_t i = at(step);
      for (size_t column = 0; column < x[i].size(); ++column) {
        for (size_t done = 0; done < step; ++done)
          x[i][column] = less_product(x[i][column], a[i][at(done)], x[at(done)][column]);
        if (!has_unit_diagonal) x[i][column] = apply(Op::Div, x[i][column], a[i][i]);
      }
    }
  }

  // With `is_adjoint`, the factors are given transposed.
  Value lu_solve(const Matrix& factors, const Value& pivots, Matrix x, bool is_adjoint) {
    const auto swap = [&](size_t k) {
      swap_rows(x, k, builder_.emit<Op::Convert>({entry_of(pivots, {static_cast<int64_t>(k)})}, {.dtype = dtype_}), 0);
    };
    for (size_t k = 0; !is_adjoint && k < x.size(); ++k) swap(k);
    substitute(factors, x, false, !is_adjoint);
    substitute(factors, x, true, is_adjoint);
    for (size_t k = x.size(); is_adjoint && k > 0; --k) swap(k - 1);
    return joined(x, false);
  }

  const bool is_standalone_;
  Shape batch_;
  DType dtype_ = DType::Float32;
  std::unordered_map<const Node*, std::map<std::string, Value>> results_;  // of each call, by where they start
};

}  // namespace

bool is_inlined_if_standalone(const Node& node) {
  constexpr std::string_view kNames[] = {"aten::linalg_cholesky_ex", "aten::linalg_lu_factor_ex",
                                         "aten::linalg_lu_solve", "aten::linalg_solve_triangular"};
  return std::ranges::count(kNames, node.as<attr::Aten>().name) && has_small_order(node) &&
         !node.operands.back().shape().back().is_symbolic() && !node.operands[0].shape().back().is_symbolic();
}

Computation inline_factorisations(const Computation& computation, bool is_standalone) {
  return FactorisationInliner(is_standalone).run(computation);
}

}  // namespace tx
