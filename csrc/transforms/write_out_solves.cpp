#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class SolveWriter : public Rewriter {
  Value rewrite(const Node& node, Values operands) override {
    if (node.op != Op::Aten) return Rewriter::rewrite(node, std::move(operands));
    const auto flag = [&](const char* name) {
      return std::ranges::count(node.as<attr::Aten>().arguments, std::string(name) + "=1") > 0;
    };
    const std::string& name = node.as<attr::Aten>().name;
    if (name == "aten::linalg_cholesky_ex" && node.as<attr::Aten>().kept == Ints{0})
      return turned(upper_factor(turned(operands[0], !flag("upper"))), !flag("upper"));
    if (name != "aten::linalg_solve_triangular") return Rewriter::rewrite(node, std::move(operands));
    // x a = b is the transpose of a' x' = b'.
    const bool is_turned = !flag("left");
    const Value x = substituted(turned(operands[0], is_turned), turned(operands[1], is_turned),
                                flag("upper") != is_turned, flag("unitriangular"));
    return turned(x, is_turned);
  }

  Value apply(Op op, const Value& left, const Value& right) { return builder_.emit(op, {left, right}); }

  Value turned(const Value& matrix, bool is_turned) {
    Ints dims = count_up(matrix.type().rank());
    std::swap(dims.end()[-1], dims.end()[-2]);
    return is_turned ? builder_.emit<Op::Transpose>({matrix}, {.dims = dims}) : matrix;
  }

  Value spread(const Value& scalar, const Shape& shape) {
    return builder_.emit<Op::Broadcast>({scalar}, {.shape = shape});
  }
  Value zeros_like(const Value& model) { return spread(builder_.constant(0, model.dtype()), model.shape()); }

  Values with_starts(Values operands, const Value& row, const Value& column) {
    operands.resize(operands.size() + operands[0].type().rank() - 2, word(0));
    operands.insert(operands.end(), {row, column});
    return operands;
  }

  // A null position takes all of that dimension.
  Value part(const Value& matrix, const Value& row, const Value& column) {
    Shape shape = matrix.shape();
    if (row.node) shape.end()[-2] = 1;
    if (column.node) shape.back() = 1;
    return builder_.emit<Op::DynamicSlice>(
        with_starts({matrix}, row.node ? row : word(0), column.node ? column : word(0)), {.shape = shape});
  }

  // Divides a row by one entry of each matrix.
  Value divided(const Value& row, const Value& entry) {
    const Shape batch(row.shape().begin(), row.shape().end() - 2);
    const Value each = builder_.emit<Op::Reshape>({entry}, {.shape = batch});
    return apply(Op::Div, row,
                 builder_.emit<Op::Broadcast>({each}, {.shape = row.shape(), .dims = count_up(batch.size())}));
  }

  // Keeps the entries of a row whose column compares so with `position`, or the other way round.
  Value masked(const Value& row, Op comparison, const Value& position, bool is_reversed) {
    const Value columns = builder_.emit<Op::Iota>({}, {.shape = row.shape(), .dim = row.type().rank() - 1});
    const Value edge = spread(position, row.shape());
    const Value is_kept = is_reversed ? apply(comparison, edge, columns) : apply(comparison, columns, edge);
    return builder_.emit(Op::Select, {is_kept, row, zeros_like(row)});
  }

  // Fills a matrix row by row. `row_at` gets a position and the rows so far, among zeros.
  Value by_rows(const Value& like, bool goes_up, const std::function<Value(const Value&, const Value&)>& row_at) {
    const Size rows = like.shape().end()[-2];
    const Values initial = {word(0), zeros_like(like)}, carries = arguments_like(initial);
    const Value end = word(rows);
    builder_.open_region();
    Region cond = builder_.close_region({apply(Op::Lt, carries[0], end)});
    builder_.open_region();
    const Value position = goes_up ? apply(Op::Sub, word(rows - 1), carries[0]) : carries[0];
    const Value filled =
        builder_.emit<Op::UpdateSlice>(with_starts({carries[1], row_at(position, carries[1])}, position, word(0)),
                                       {.steps = Ints(like.type().rank(), 1)});
    Region body = builder_.close_region({apply(Op::Add, carries[0], word(1)), filled});
    return {builder_.loop(initial, carries, std::move(cond), std::move(body)), 1};
  }

  Value substituted(const Value& a, const Value& b, bool is_upper, bool has_unit_diagonal) {
    return by_rows(b, is_upper, [&](const Value& i, const Value& x) {
      const Value known = apply(Op::Dot, masked(part(a, i, {}), Op::Lt, i, is_upper), x);
      const Value rest = apply(Op::Sub, part(b, i, {}), known);
      return has_unit_diagonal ? rest : divided(rest, part(a, i, i));
    });
  }

  // As StableHLO's, it has NaN from the first step that fails.
  Value upper_factor(const Value& a) {
    return by_rows(a, false, [&](const Value& i, const Value& factor) {
      const Value rest = apply(Op::Sub, part(a, i, {}), apply(Op::Dot, turned(part(factor, {}, i), true), factor));
      return masked(divided(rest, builder_.emit(Op::Sqrt, {part(rest, {}, i)})), Op::Le, i, true);
    });
  }
};

}  // namespace

Computation write_out_solves(const Computation& computation) { return SolveWriter().run(computation); }

}  // namespace tx
