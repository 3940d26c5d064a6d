// The commonest ops on the device, recorded without running any Python.
#pragma once

#include <variant>

#include "device/dlpack.h"
#include "device/storage.h"

namespace tx::device {

// A tensor that refers to a storage, which it keeps alive. The receiver calls its deleter.
dlpack::ManagedTensor* tensor_over(std::shared_ptr<Storage> storage);

using QuickOperand = std::variant<dlpack::Tensor, double>;

// `left op right`, for a whole row-major float tensor with another of its type or with a Python number. Null for
// any other operands, which need the general path.
std::shared_ptr<Storage> record_quickly(Op op, const dlpack::Tensor& left, const QuickOperand& right,
                                        Location location);

}  // namespace tx::device
