#include "stablehlo/aten_ops.h"

#include <algorithm>
#include <map>

#include "ir/aten_arguments.h"
#include "stablehlo/syntax.h"
#include "support/error.h"

namespace tx::stablehlo {
namespace {

struct Convolution {
  const char *left, *right, *result;  // the meaning of the first two dimensions of each
  Ints strides, before, after, left_dilation, right_dilation;
  int64_t feature_groups = 1, batch_groups = 1;
};

class AtenOpWriter {
 public:
  AtenOpWriter(OpWriter& out, const Node& node, const Names& operands) : out_(out), node_(node), operands_(operands) {
    for (AtenArgument& argument : aten_arguments(node)) arguments_[argument.name] = argument.numbers;
  }

  Name write() {
    const std::string& name = node_.as<attr::Aten>().name;
    if (name == "aten::convolution") return number("transposed") ? transposed_convolution() : convolution();
    if (name == "aten::convolution_backward") return weight_gradient();
    if (name == "aten::linalg_cholesky_ex" && node_.as<attr::Aten>().kept == Ints{0}) return cholesky();
    if (name == "aten::linalg_solve_triangular") return triangular_solve();
    if (name == kFft) return fft();
    throw RuleError(str(name, place_text(node_.location), " is a kernel of ATen that has no StableHLO form"));
  }

 private:
  const Ints& list(const char* name) const { return arguments_.at(name); }
  int64_t number(const char* name) const { return list(name).at(0); }
  static const char* boolean(bool value) { return value ? "true" : "false"; }
  int64_t spatial_rank() const { return node_.type().rank() - 2; }

  Name convolve(const Name& left, const Name& right, const Convolution& form) {
    const Ints axes = count_up(spatial_rank());
    const auto layout = [&](const char* leading) { return str("[", leading, ", ", join(axes), "]"); };
    const std::string padding = join(axes, [&](int64_t k) { return bracketed({form.before[k], form.after[k]}); });
    return out_.write_one(
        "convolution", {left, right}, node_.type(),
        str("dimension_numbers = #stablehlo.conv<", layout(form.left), "x", layout(form.right), "->",
            layout(form.result), ">, window_strides = ", int_array(form.strides), ", padding = dense<[", padding,
            "]> : tensor<", axes.size(), "x2xi64>, lhs_dilation = ", int_array(form.left_dilation),
            ", rhs_dilation = ", int_array(form.right_dilation), ", feature_group_count = ", form.feature_groups,
            " : i64, batch_group_count = ", form.batch_groups, " : i64, ", out_.precision_config(left.type.dtype)));
  }

  Name convolution() {
    return convolve(operands_[0], operands_[1],
                    {"b, f", "o, i", "b, f", list("stride"), list("padding"), list("padding"), Ints(spatial_rank(), 1),
                     list("dilation"), number("groups")});
  }

  // torch stacks the groups along the input channels, and StableHLO along the output channels.
  Name regrouped(const Name& weight, int64_t groups) {
    if (groups == 1) return weight;
    const DType dtype = weight.type.dtype;
    Shape shape = weight.type.shape;
    const int64_t inputs = shape[0] / groups, rest = weight.type.elements() / shape[0];
    const Name split = out_.write_one("reshape", {weight}, {dtype, {groups, inputs, rest}});
    const Name swapped =
        out_.write_one("transpose", {split}, {dtype, {inputs, groups, rest}}, "permutation = " + int_array({1, 0, 2}));
    shape[0] = inputs;
    shape[1] *= groups;
    return out_.write_one("reshape", {swapped}, {dtype, shape});
  }

  // A plain convolution of the input spread apart, with the weight mirrored.
  Name transposed_convolution() {
    const Name weight = regrouped(operands_[1], number("groups"));
    Ints mirrored, before, after;
    for (int64_t k = 0; k < spatial_rank(); ++k) {
      mirrored.push_back(k + 2);
      before.push_back(list("dilation")[k] * (weight.type.shape[k + 2] - 1) - list("padding")[k]);
      after.push_back(before[k] + list("output_padding")[k]);
    }
    return convolve(operands_[0],
                    out_.write_one("reverse", {weight}, weight.type, "dimensions = " + int_array(mirrored)),
                    {"b, f", "i, o", "b, f", Ints(spatial_rank(), 1), before, after, list("stride"), list("dilation"),
                     number("groups")});
  }

  // The output's gradient slides over the input, and the batch is summed. If transposed, the two change places.
  Name weight_gradient() {
    TX_ASSERT(node_.as<attr::Aten>().kept == Ints{1}, "convolution_backward is called only for the weight");
    const bool is_transposed = number("transposed");
    const Name &image = operands_[is_transposed ? 0 : 1], &window = operands_[is_transposed ? 1 : 0];
    Ints after;
    for (int64_t k = 0; k < spatial_rank(); ++k) {
      const int64_t reach = (node_.type().shape[k + 2] - 1) * list("dilation")[k] +
                            (window.type.shape[k + 2] - 1) * list("stride")[k] + 1;
      after.push_back(reach - image.type.shape[k + 2] - list("padding")[k]);
    }
    return convolve(image, window,
                    {"f, b", "i, o", "f, b", list("dilation"), list("padding"), after, Ints(spatial_rank(), 1),
                     list("stride"), 1, number("groups")});
  }

  // StableHLO leaves the other triangle open.
  Name cholesky() {
    const Type &type = node_.type(), positions{DType::Int64, type.shape};
    const auto along = [&](int64_t dim) { return out_.iota(positions, type.rank() + dim); };
    const Name factor = out_.write_one("cholesky", operands_, type, str("lower = ", boolean(!number("upper"))));
    const Name is_kept = out_.compare(number("upper") ? "LE" : "GE", {along(-2), along(-1)});
    const Name zeros = out_.broadcast(out_.constant(0, type.dtype), type, {});
    return out_.write_one("select", {is_kept, factor, zeros}, type);
  }

  Name triangular_solve() {
    return out_.write_one("triangular_solve", operands_, node_.type(),
                          str("left_side = ", boolean(number("left")), ", lower = ", boolean(!number("upper")),
                              ", unit_diagonal = ", boolean(number("unitriangular")),
                              ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>"));
  }

  // StableHLO transforms the last dimension, and divides an inverse by its length.
  Name fft() {
    const auto swapped = [](Type type) {
      std::swap(type.shape[1], type.shape[2]);
      return type;
    };
    const auto transposed = [&](const Name& x) {
      return out_.write_one("transpose", {x}, swapped(x.type), "permutation = " + int_array({0, 2, 1}));
    };
    const auto kind = static_cast<FftKind>(number("kind"));
    const Size length = (kind == FftKind::ToReal ? node_.type() : operands_[0].type).shape[1];
    if (length.is_symbolic()) throw RuleError("StableHLO has no Fourier transform whose length is dynamic");
    constexpr const char* kNames[] = {"FFT", "IFFT", "RFFT", "IRFFT"};
    const Type& type = node_.type();
    const Name result = transposed(out_.write_one(
        "fft", {transposed(operands_[0])}, swapped(type),
        str("fft_type = #stablehlo<fft_type ", kNames[number("kind")], ">, fft_length = ", int_array({length}))));
    if (kind == FftKind::Forward || kind == FftKind::FromReal) return result;
    const Type real{is_complex(type.dtype) ? part_of(type.dtype) : type.dtype, type.shape};
    const Name factor = out_.broadcast(out_.constant(bits_of(length.usual(), real.dtype), real.dtype), real, {});
    const auto scaled = [&](const Name& x) { return out_.write_one("multiply", {x, factor}, real); };
    if (kind == FftKind::ToReal) return scaled(result);
    return out_.write_one(
        "complex", {scaled(out_.write_one("real", {result}, real)), scaled(out_.write_one("imag", {result}, real))},
        type);
  }

  OpWriter& out_;
  const Node& node_;
  const Names& operands_;
  std::map<std::string, Ints> arguments_;
};

}  // namespace

Name write_aten_op(OpWriter& out, const Node& node, const Names& operands) {
  return AtenOpWriter(out, node, operands).write();
}

}  // namespace tx::stablehlo
