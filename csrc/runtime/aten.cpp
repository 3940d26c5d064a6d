#include "runtime/aten.h"

#include <dlfcn.h>

#include <memory>
#include <stdexcept>

#include "ir/error.h"
#include "ir/type.h"

namespace tx::runtime {
namespace {

struct {
  int32_t (*from_blob)(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset,
                       int32_t dtype, int32_t device_type, int32_t device_index, void** tensor);
  int32_t (*release)(void* tensor);
  int32_t (*mm_out)(void* result, void* left, void* right);
  int32_t (*thread_count)(uint32_t* count);
  int32_t (*float32)();
  int32_t (*float64)();
  int32_t (*cpu)();
} aten;

using Tensor = std::unique_ptr<void, int32_t (*)(void*)>;

void require_success(int32_t status) {
  if (status != 0) throw std::runtime_error("ATen failed in a matrix product, most likely for lack of memory");
}

Tensor matrix(void* base, int64_t offset, DType dtype, int64_t rows, int64_t columns, const int64_t* strides) {
  const int64_t sizes[] = {rows, columns};
  void* tensor = nullptr;
  require_success(aten.from_blob(static_cast<char*>(base) + offset * size_of(dtype), 2, sizes, strides, 0,
                                 dtype == DType::Float32 ? aten.float32() : aten.float64(), aten.cpu(), 0, &tensor));
  return {tensor, aten.release};
}

}  // namespace

void connect_aten(const std::string& library_path) {
  void* const library = dlopen(library_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(str("torch has not loaded ", library_path));
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (!function) throw std::runtime_error(str("this torch lacks ", name, "; torch_ext needs torch 2.11 or later"));
  };
  find(aten.from_blob, "aoti_torch_create_tensor_from_blob");
  find(aten.release, "aoti_torch_delete_tensor_object");
  find(aten.mm_out, "aoti_torch_cpu_mm_out");
  find(aten.thread_count, "torch_get_num_threads");
  find(aten.float32, "aoti_torch_dtype_float32");
  find(aten.float64, "aoti_torch_dtype_float64");
  find(aten.cpu, "aoti_torch_device_type_cpu");
}

int aten_thread_count() {
  uint32_t count = 1;
  return aten.thread_count(&count) == 0 ? static_cast<int>(count) : 1;
}

void aten_multiply(void* const* buffers, const int64_t* description) {
  const auto dtype = static_cast<DType>(description[0]);
  const int64_t rank = description[1], columns = description[2];
  const int64_t *shape = description + 3, *left_strides = shape + rank, *right_strides = left_strides + rank;
  const int64_t rows = shape[rank - 2], depth = shape[rank - 1], result_strides[] = {columns, 1};
  int64_t batches = 1;
  for (int64_t dim = 0; dim < rank - 2; ++dim) batches *= shape[dim];

  for (int64_t batch = 0; batch < batches; ++batch) {
    int64_t left = 0, right = 0;
    for (int64_t dim = rank - 3, rest = batch; dim >= 0; rest /= shape[dim--]) {
      left += rest % shape[dim] * left_strides[dim];
      right += rest % shape[dim] * right_strides[dim];
    }
    require_success(aten.mm_out(matrix(buffers[0], batch * rows * columns, dtype, rows, columns, result_strides).get(),
                                matrix(buffers[1], left, dtype, rows, depth, left_strides + rank - 2).get(),
                                matrix(buffers[2], right, dtype, depth, columns, right_strides + rank - 2).get()));
  }
}

}  // namespace tx::runtime
