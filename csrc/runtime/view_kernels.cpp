#include "runtime/view_kernels.h"

#include <algorithm>
#include <memory>

#include "ir/type.h"
#include "runtime/aten.h"
#include "support/error.h"

namespace tx::runtime {
namespace {

// A kernel owns the arguments on its stack, and leaves its result there.
using BoxedKernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);
using Owned = std::unique_ptr<void, int32_t (*)(void*)>;

struct {
  int32_t (*new_library)(const char* space, const char* key, const char* file, uint32_t line, void** library);
  int32_t (*implement)(void* library, const char* name, BoxedKernel kernel, uint64_t version);
  int32_t (*dispatch)(const char* name, const char* overload, uint64_t* stack, uint64_t version);
  int32_t (*reinterpret)(void* tensor, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t moved_by,
                         void** view);
  int32_t (*release)(void* tensor);
  int32_t (*offset_of)(void* tensor, int64_t* offset);
  int32_t (*bytes_of_storage)(void* tensor, int64_t* bytes);
  int32_t (*dtype_of)(void* tensor, int32_t* dtype);
  size_t (*element_size)(int32_t dtype);
  int32_t (*list_size)(void* list, size_t* size);
  int32_t (*list_item)(void* list, size_t index, uint64_t* item);
  int32_t (*delete_list)(void* list);
  const char* (*last_error)();  // null before torch 2.13
} shim;

Ints take_list(uint64_t word) {
  const Owned list(reinterpret_cast<void*>(word), shim.delete_list);
  size_t size = 0;
  shim.list_size(list.get(), &size);
  Ints items(size);
  for (size_t k = 0; k < size; ++k) shim.list_item(list.get(), k, reinterpret_cast<uint64_t*>(&items[k]));
  return items;
}

void as_strided(uint64_t* stack, uint64_t, uint64_t) {
  const Owned tensor(reinterpret_cast<void*>(stack[0]), shim.release);
  const Ints sizes = take_list(stack[1]), strides = take_list(stack[2]);
  const std::unique_ptr<uint64_t> given(reinterpret_cast<uint64_t*>(stack[3]));
  int64_t own = 0, bytes = 0;
  int32_t dtype = 0;
  shim.offset_of(tensor.get(), &own), shim.bytes_of_storage(tensor.get(), &bytes), shim.dtype_of(tensor.get(), &dtype);
  const int64_t offset = given ? static_cast<int64_t>(*given) : own;
  const auto refuse = [&](const char* cause) {
    throw std::runtime_error(
        str("as_strided: sizes [", join(sizes), "], strides [", join(strides), "] and storage offset ", offset, cause));
  };
  const auto is_negative = [](int64_t number) { return number < 0; };
  if (sizes.size() != strides.size()) refuse(" have a mismatch in length");
  if (offset < 0 || std::ranges::any_of(sizes, is_negative) || std::ranges::any_of(strides, is_negative))
    refuse(" must not be negative");
  double last = static_cast<double>(offset);
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1.0) * strides[dim];
  if (!contains(sizes, 0) && (last + 1) * shim.element_size(dtype) > bytes)
    refuse(" are out of bounds for the storage");
  void* view = nullptr;
  if (shim.reinterpret(tensor.get(), std::ssize(sizes), sizes.data(), strides.data(), offset - own, &view) != 0)
    refuse(" make too large a tensor");
  stack[0] = reinterpret_cast<uintptr_t>(view);
}

// Below autograd the two ops are the same, and torch has the second for every device.
void view(uint64_t* stack, uint64_t, uint64_t) {
  if (shim.dispatch("aten::_unsafe_view", "", stack, kStackVersion) == 0) return;
  throw std::runtime_error(shim.last_error
                               ? shim.last_error()
                               : "view's shape is invalid for its input, or not compatible with its strides");
}

}  // namespace

void register_view_kernels() {
  find_in_aten(shim.new_library, "aoti_torch_library_init_impl");
  find_in_aten(shim.implement, "torch_library_impl");
  find_in_aten(shim.dispatch, "torch_call_dispatcher");
  find_in_aten(shim.reinterpret, "aoti_torch__reinterpret_tensor");
  find_in_aten(shim.release, "aoti_torch_delete_tensor_object");
  find_in_aten(shim.offset_of, "aoti_torch_get_storage_offset");
  find_in_aten(shim.bytes_of_storage, "aoti_torch_get_storage_size");
  find_in_aten(shim.dtype_of, "aoti_torch_get_dtype");
  find_in_aten(shim.element_size, "aoti_torch_dtype_element_size");
  find_in_aten(shim.list_size, "torch_list_size");
  find_in_aten(shim.list_item, "torch_list_get_item");
  find_in_aten(shim.delete_list, "torch_delete_list");
  find_in_aten(shim.last_error, "torch_exception_get_what_without_backtrace", /*is_required=*/false);
  static void* library = nullptr;
  const bool has_failed = shim.new_library("aten", "PrivateUse1", __FILE__, __LINE__, &library) ||
                          shim.implement(library, "as_strided", as_strided, kStackVersion) ||
                          shim.implement(library, "view", view, kStackVersion);
  TX_ASSERT(!has_failed, "torch has refused the device's view kernels");
}

}  // namespace tx::runtime
