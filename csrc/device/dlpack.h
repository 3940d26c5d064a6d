// The part of DLPack 1.x's C interface through which the device makes and reads torch tensors without linking torch.
#pragma once

#include <cstdint>

namespace tx::dlpack {

inline constexpr int32_t kCpu = 1;
inline constexpr int32_t kExtensionDevice = 12;  // torch's PrivateUse1

struct DataType {
  uint8_t code, bits;
  uint16_t lanes = 1;
  bool operator==(const DataType&) const = default;
};

// In the order of tx::DType.
inline constexpr DataType kDataTypes[] = {{6, 8},  {1, 8},  {0, 8},  {0, 16},  {0, 32}, {0, 64},
                                          {2, 32}, {2, 64}, {2, 16}, {4, 16},  {1, 16}, {1, 32},
                                          {1, 64}, {5, 32}, {5, 64}, {5, 128}, {10, 8}, {12, 8}};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  DataType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ManagedTensor {
  uint32_t major_version, minor_version;
  void* context;
  void (*deleter)(ManagedTensor*);
  uint64_t flags;
  Tensor tensor;
};

// The functions return 0, or set a Python error.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  void *previous_api, *allocate, *managed_from_python;
  int (*managed_to_python)(ManagedTensor* owned, void** object);
  int (*borrow_from_python)(void* object, Tensor* tensor);
};

}  // namespace tx::dlpack
