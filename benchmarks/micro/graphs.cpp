#include "graphs.h"

#include "ir/builder.h"

namespace tx::micro {
namespace {

constexpr int64_t kRows = 32, kColumns = 64;

class GraphWriter : public Builder {
 public:
  Value input(const Type& type = {DType::Float32, {kRows, kColumns}}) {
    graph.inputs.push_back(data(type, Origin::Tensor, 0, {}, nullptr));
    return graph.inputs.back();
  }

  // Four nodes. The result is read twice by the next layer, so it is stored.
  Value layer(const Value& x) {
    const Value sums = emit<Op::Reduce>({x}, {.dims = {1}, .combiner = Op::Add});
    const Value spread = emit<Op::Broadcast>({sums}, {.shape = x.shape(), .dims = {0}});
    return emit(Op::Tanh, {emit(Op::Sub, {x, spread})});
  }

  // Six nodes, and for each carry five more.
  Values repeat_layers(const Value& count, Values initial) {
    initial.push_back(count);
    Values arguments, results;
    for (const Value& value : initial) arguments.push_back(argument(value.type(), depth()));
    const Value& left = arguments.back();
    open_region();
    Region condition = close_region({emit(Op::Lt, {constant(0, DType::Int64), left})});
    open_region();
    for (size_t k = 0; k + 1 < arguments.size(); ++k) results.push_back(layer(arguments[k]));
    results.push_back(emit(Op::Sub, {left, constant(1, DType::Int64)}));
    Region body = close_region(results);
    return results_of(loop(initial, arguments, std::move(condition), std::move(body)));
  }

  Graph finish(Values outputs) {
    graph.outputs = std::move(outputs);
    return std::move(graph);
  }

  Graph graph;
};

}  // namespace

Graph chain(int64_t nodes) {
  GraphWriter writer;
  const Value other = writer.input();
  Value x = writer.input();
  for (int64_t k = 0; k < nodes; k += 2) x = writer.emit(Op::Sin, {writer.emit(Op::Add, {x, other})});
  return writer.finish({x});
}

Graph training(int64_t nodes) {
  GraphWriter writer;
  Values activations{writer.input()};
  for (int64_t k = 0; k < nodes; k += 9) activations.push_back(writer.layer(activations.back()));
  Value gradient = writer.input();
  for (; !activations.empty(); activations.pop_back()) {
    gradient = writer.layer(writer.emit(Op::Mul, {gradient, activations.back()}));
  }
  return writer.finish({gradient});
}

Graph updates(int64_t nodes) {
  GraphWriter writer;
  for (int64_t k = 0; k < nodes; k += 5) {
    const Value parameter = writer.input();
    writer.graph.writes.emplace_back(parameter, writer.layer(parameter));
  }
  return writer.finish({});
}

Graph branches(int64_t nodes) {
  GraphWriter writer;
  const Value flag = writer.input({DType::Bool, {}});
  Value x = writer.input();
  for (int64_t k = 0; k < nodes; k += 6) {
    writer.open_region();
    Region on_true = writer.close_region({writer.layer(x)});
    writer.open_region();
    Region on_false = writer.close_region({writer.emit(Op::Neg, {x})});
    x = {writer.cond(flag, std::move(on_true), std::move(on_false))};
  }
  return writer.finish({x});
}

Graph loops(int64_t nodes) {
  GraphWriter writer;
  const Value count = writer.input({DType::Int64, {}});
  Value x = writer.input();
  for (int64_t k = 0; k < nodes; k += 11) x = writer.repeat_layers(count, {x}).front();
  return writer.finish({x});
}

Graph carries(int64_t nodes) {
  GraphWriter writer;
  const Value count = writer.input({DType::Int64, {}});
  Values initial;
  for (int64_t k = 0; k < nodes; k += 6) initial.push_back(writer.input());
  return writer.finish(writer.repeat_layers(count, initial));
}

}  // namespace tx::micro
