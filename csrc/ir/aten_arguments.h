// The arguments of an `aten` node, in the order of the op's schema. The node holds each as a text:
//   input=Tensor   bias=None   groups=1   stride=[2, 2]   mode='reduced'
// A bool is 0 or 1, and each Tensor stands for the next operand.
#pragma once

#include "ir/graph.h"

namespace tx {

// Two kernels that are not ATen's are called in the same way.
// (input, kind): the unscaled Fourier transforms of [outer, length, inner] along the middle.
inline constexpr char kFft[] = "torch_ext::fft";
enum class FftKind : uint8_t { Forward, Backward, FromReal, ToReal };
// (starts, columns, values, dense): a matrix of compressed rows, with valid int32 indices, times a dense one.
inline constexpr char kSparseProduct[] = "torch_ext::sparse_product";

// Or the gradient of one's weight.
inline bool is_convolution(const Node& node) {
  return node.op == Op::Aten && node.as<attr::Aten>().name.starts_with("aten::convolution");
}

struct AtenArgument {
  enum class Kind : uint8_t { Tensor, None, Integer, List, String };

  std::string name;
  Kind kind;
  Ints numbers;  // the integer, the list, or the string's characters
};

std::vector<AtenArgument> aten_arguments(const Node& node);

}  // namespace tx
