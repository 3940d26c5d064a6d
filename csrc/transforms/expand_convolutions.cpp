#include <map>

#include "ir/aten_arguments.h"
#include "ir/rewriter.h"
#include "transforms/passes.h"

namespace tx {
namespace {

class ConvolutionExpander : public Rewriter {
 public:
  explicit ConvolutionExpander(bool of_floats) : of_floats_(of_floats) {}

  bool expands(const Node& node) const { return is_convolution(node) && (of_floats_ || !is_float(node.type().dtype)); }

 private:
  Value rewrite(const Node& node, Values operands) override {
    if (!expands(node)) return Rewriter::rewrite(node, std::move(operands));
    for (AtenArgument& argument : aten_arguments(node)) arguments_[argument.name] = argument.numbers;
    groups_ = arguments_["groups"][0];
    const bool is_transposed = arguments_["transposed"][0];
    if (node.as<attr::Aten>().name == "aten::convolution")
      return convolved(operands[0], operands[1], node.type().shape, is_transposed);
    // The output's gradient meets the windows of the input. If transposed, the two change places.
    return weight_gradient(operands[is_transposed ? 0 : 1], operands[is_transposed ? 1 : 0], node.type().shape);
  }

  static Shape spatial(const Shape& shape) { return {shape.begin() + 2, shape.end()}; }

  Value reshaped(const Value& value, const Shape& shape) {
    return builder_.emit<Op::Reshape>({value}, {.shape = shape});
  }

  // Splits it as `parts`, reorders those, and joins them as `shape`.
  Value rearranged(const Value& value, const Shape& parts, const Ints& order, const Shape& shape) {
    return reshaped(builder_.emit<Op::Transpose>({reshaped(value, parts)}, {.dims = order}), shape);
  }

  // [group, output and image, tap and channel]. What lies outside the image is zero.
  Value windows(const Value& image, const Shape& outputs, const Shape& taps, bool is_transposed) {
    const int64_t rank = std::ssize(taps);
    Shape space = outputs;
    space.insert(space.end(), taps.begin(), taps.end());
    const auto apply = [&](Op op, const Value& left, const Value& right) { return builder_.emit(op, {left, right}); };
    const auto spread = [&](const Value& scalar, const Shape& shape) {
      return builder_.emit<Op::Broadcast>({scalar}, {.shape = shape});
    };
    const auto number = [&](const Size& size) { return spread(word(size), space); };
    const auto along = [&](int64_t dim) { return builder_.emit<Op::Iota>({}, {.shape = space, .dim = dim}); };
    Ints channels_last;
    for (int64_t dim = 0; dim < rank + 2; ++dim) channels_last.push_back((dim + 2) % (rank + 2));
    Values read = {builder_.emit(Op::Copy, {builder_.emit<Op::Transpose>({image}, {.dims = channels_last})})};
    Value is_inside = spread(builder_.constant(true, DType::Bool), space);
    for (int64_t k = 0; k < rank; ++k) {
      const Value stride = number(arguments_["stride"][k]);
      const Value reach = apply(Op::Sub, apply(Op::Mul, along(rank + k), number(arguments_["dilation"][k])),
                                number(arguments_["padding"][k]));
      const Value at =
          is_transposed ? apply(Op::Sub, along(k), reach) : apply(Op::Add, apply(Op::Mul, along(k), stride), reach);
      read.push_back(is_transposed ? apply(Op::Div, at, stride) : at);
      if (is_transposed) is_inside = apply(Op::And, is_inside, apply(Op::Eq, apply(Op::Rem, at, stride), number(0)));
      is_inside = apply(Op::And, apply(Op::And, is_inside, apply(Op::Le, number(0), at)),
                        apply(Op::Lt, read.back(), number(image.shape()[2 + k])));
    }
    const Value all = builder_.emit<Op::Gather>(read, {.dims = count_up(rank)});
    const Value mask = builder_.emit<Op::Broadcast>({is_inside}, {.shape = all.shape(), .dims = count_up(2 * rank)});
    const Value kept = builder_.emit(Op::Select, {mask, all, spread(builder_.constant(0, image.dtype()), all.shape())});
    const Size images = image.shape()[0], channels = image.shape()[1] / groups_;
    return rearranged(kept, {product(outputs), product(taps), images, groups_, channels}, {3, 0, 2, 1, 4},
                      {groups_, product(outputs) * images, product(taps) * channels});
  }

  Value convolved(const Value& image, const Value& weight, const Shape& shape, bool is_transposed) {
    const Value rows = windows(image, spatial(shape), spatial(weight.shape()), is_transposed);
    const Size channels = shape[1] / groups_;
    const Value factors =
        rearranged(weight, {groups_, weight.shape()[0] / groups_, weight.shape()[1], product(spatial(weight.shape()))},
                   is_transposed ? Ints{0, 3, 1, 2} : Ints{0, 3, 2, 1}, {groups_, rows.shape()[2], channels});
    return rearranged(builder_.emit(Op::Dot, {rows, factors}), {groups_, product(spatial(shape)), shape[0], channels},
                      {2, 0, 3, 1}, shape);
  }

  Value weight_gradient(const Value& image, const Value& window, const Shape& shape) {
    const Value rows = windows(image, spatial(window.shape()), spatial(shape), false);
    const Size channels = shape[0] / groups_;
    const Value factors = rearranged(window, {window.shape()[0], groups_, channels, product(spatial(window.shape()))},
                                     {1, 2, 3, 0}, {groups_, channels, rows.shape()[1]});
    return rearranged(builder_.emit(Op::Dot, {factors, rows}), {shape[0], product(spatial(shape)), shape[1]}, {0, 2, 1},
                      shape);
  }

  const bool of_floats_;
  std::map<std::string, Ints> arguments_;
  int64_t groups_ = 1;
};

}  // namespace

Computation expand_convolutions(const Computation& computation, bool of_floats) {
  ConvolutionExpander expander(of_floats);
  bool has_one = false;
  for_each_node(computation.body, [&](const NodePtr& node) { has_one |= expander.expands(*node); });
  return has_one ? expander.run(computation) : computation;
}

}  // namespace tx
