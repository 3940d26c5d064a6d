#include "device/quick_ops.h"

#include <algorithm>

#include "ir/builder.h"

namespace tx::device {
namespace {

static_assert(std::size(dlpack::kDataTypes) == kDTypeCount);

struct OwningTensor : dlpack::ManagedTensor {
  std::shared_ptr<Storage> storage;
  Ints shape;
  Ints strides;
};

std::optional<Value> whole_value(const dlpack::Tensor& tensor) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  const std::shared_ptr<Storage> storage = Storage::find(address);
  if (!storage || storage->address() != address || storage->failure || storage->sharding || storage->alias ||
      !storage->strides.empty())
    return std::nullopt;
  const Type& type = storage->value.type();
  if (!is_float(type.dtype) || tensor.dtype != dlpack::kDataTypes[static_cast<int>(type.dtype)] ||
      tensor.rank != type.rank()) {
    return std::nullopt;
  }
  for (int64_t dim = tensor.rank - 1, stride = 1; dim >= 0; stride *= type.shape[dim--]) {
    if (tensor.shape[dim] != type.shape[dim] || tensor.strides[dim] != stride) return std::nullopt;
  }
  return storage->value;
}

}  // namespace

dlpack::ManagedTensor* tensor_over(std::shared_ptr<Storage> storage) {
  const Type& type = storage->value.type();
  auto* owner = new OwningTensor{{.major_version = 1},
                                 storage,
                                 type.shape,
                                 storage->strides.empty() ? Ints(dense_strides(type.shape)) : storage->strides};
  owner->deleter = [](dlpack::ManagedTensor* self) { delete static_cast<OwningTensor*>(self); };
  owner->tensor = {.data = reinterpret_cast<void*>(storage->address()),
                   .device_type = dlpack::kExtensionDevice,
                   .rank = static_cast<int32_t>(type.rank()),
                   .dtype = dlpack::kDataTypes[static_cast<int>(type.dtype)],
                   .shape = owner->shape.data(),
                   .strides = owner->strides.data()};
  return owner;
}

std::shared_ptr<Storage> record_quickly(Op op, const dlpack::Tensor& left, const QuickOperand& right,
                                        Location location) {
  thread_local Builder builder;
  const std::optional<Value> first = whole_value(left);
  if (!first || is_sync_due()) return nullptr;
  builder.location = std::move(location);
  std::optional<Value> second;
  if (const double* number = std::get_if<double>(&right)) {
    // The same nodes as on the general path, so that both give one cache key.
    second = builder.data({first->dtype(), {}}, Origin::Literal, bits_of(*number, first->dtype()), {}, nullptr);
    if (!first->shape().empty()) second = builder.emit(Op::Broadcast, {*second}, {.shape = first->shape()});
  } else {
    second = whole_value(std::get<dlpack::Tensor>(right));
  }
  if (!second || second->type() != first->type()) return nullptr;
  return Storage::create(builder.emit(op, {*first, *second}), {});
}

}  // namespace tx::device
