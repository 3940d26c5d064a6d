#include "runtime/aten.h"

#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <span>
#include <stdexcept>

#include "ir/aten_arguments.h"
#include "support/error.h"

namespace tx::runtime {
namespace {

struct {
  int32_t (*from_blob)(void* data, int64_t rank, const int64_t* sizes, const int64_t* strides, int64_t offset,
                       int32_t dtype, int32_t device_type, int32_t device_index, void** tensor);
  int32_t (*release)(void* tensor);
  int32_t (*mm_out)(void* result, void* left, void* right);
  int32_t (*thread_count)(uint32_t* count);
  int32_t (*dispatch)(const char* name, const char* overload, uint64_t* stack, uint64_t version);
  int32_t (*new_list)(size_t capacity, void** list);
  int32_t (*append)(void* list, uint64_t item);
  int32_t (*new_string)(const char* characters, size_t length, void** string);
  int32_t (*rank_of)(void* tensor, int64_t* rank);
  int32_t (*sizes_of)(void* tensor, int64_t** sizes);
  int32_t (*copy)(void* destination, void* source, int32_t non_blocking);
  int32_t (*int32)();
  int32_t (*float32)();
  int32_t (*float64)();
  int32_t (*cpu)();
  void* library;
  int max_threads;
} aten;

using Tensor = std::unique_ptr<void, int32_t (*)(void*)>;

// The release of torch, 2.11, whose conventions for a stack of arguments are followed here.
constexpr uint64_t kStackVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

void require_success(int32_t status) {
  if (status != 0) throw std::runtime_error("ATen failed, most likely for lack of memory");
}

Tensor over(void* memory, DType dtype, std::span<const int64_t> sizes, const int64_t* strides) {
  TX_ASSERT(is_float(dtype) || dtype == DType::Int32, "ATen is not called with ", name_of(dtype));
  const int32_t code = dtype == DType::Float32 ? aten.float32() : is_float(dtype) ? aten.float64() : aten.int32();
  void* tensor = nullptr;
  require_success(aten.from_blob(memory, std::ssize(sizes), sizes.data(), strides, 0, code, aten.cpu(), 0, &tensor));
  return {tensor, aten.release};
}

Tensor dense(void* memory, DType dtype, const Ints& shape) {
  // A scalar too needs pointers that are not null.
  static constexpr int64_t kNothing = 0;
  if (shape.empty()) return over(memory, dtype, {&kNothing, size_t{0}}, &kNothing);
  return over(memory, dtype, shape, Ints(dense_strides(shape)).data());
}

Tensor matrix(void* base, int64_t offset, DType dtype, int64_t rows, int64_t columns, const int64_t* strides) {
  const int64_t sizes[] = {rows, columns};
  return over(static_cast<char*>(base) + offset * size_of(dtype), dtype, sizes, strides);
}

Ints shape_of(const Tensor& tensor) {
  int64_t rank = 0, *sizes = nullptr;
  require_success(aten.rank_of(tensor.get(), &rank));
  require_success(aten.sizes_of(tensor.get(), &sizes));
  return {sizes, sizes + rank};
}

// Reads what loop::describe_aten_call wrote.
struct Words {
  const int64_t* next;

  int64_t number() { return *next++; }
  std::span<const int64_t> list() {
    const std::span<const int64_t> items(next + 1, *next);
    next += items.size() + 1;
    return items;
  }
};

// The dispatcher takes over what the word points to.
uint64_t stack_word(Words& words, void* const*& operands) {
  const auto kind = static_cast<AtenArgument::Kind>(words.number());
  const std::span<const int64_t> numbers = words.list();
  void* handle = nullptr;
  switch (kind) {
    case AtenArgument::Kind::None: break;
    case AtenArgument::Kind::Integer: return numbers[0];
    case AtenArgument::Kind::Tensor:
      handle = dense(*operands++, static_cast<DType>(numbers[0]), {numbers.begin() + 1, numbers.end()}).release();
      break;
    case AtenArgument::Kind::List:
      require_success(aten.new_list(numbers.size(), &handle));
      for (const int64_t number : numbers) require_success(aten.append(handle, number));
      break;
    case AtenArgument::Kind::String:
      require_success(aten.new_string(std::string(numbers.begin(), numbers.end()).data(), numbers.size(), &handle));
      break;
  }
  return reinterpret_cast<uintptr_t>(handle);
}

}  // namespace

void connect_aten(const std::string& library_path, int max_threads) {
  void* const library = dlopen(library_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(str("torch has not loaded ", library_path));
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (!function) throw std::runtime_error(str("this torch lacks ", name, "; torch_ext needs torch 2.11 or later"));
  };
  aten.library = library;
  aten.max_threads = max_threads;
  find(aten.from_blob, "aoti_torch_create_tensor_from_blob");
  find(aten.release, "aoti_torch_delete_tensor_object");
  find(aten.mm_out, "aoti_torch_cpu_mm_out");
  find(aten.thread_count, "torch_get_num_threads");
  find(aten.dispatch, "torch_call_dispatcher");
  find(aten.new_list, "torch_new_list_reserve_size");
  find(aten.append, "torch_list_push_back");
  find(aten.new_string, "torch_new_string_handle");
  find(aten.rank_of, "aoti_torch_get_dim");
  find(aten.sizes_of, "aoti_torch_get_sizes");
  find(aten.copy, "aoti_torch_copy_");
  find(aten.int32, "aoti_torch_dtype_int32");
  find(aten.float32, "aoti_torch_dtype_float32");
  find(aten.float64, "aoti_torch_dtype_float64");
  find(aten.cpu, "aoti_torch_device_type_cpu");
}

int aten_thread_count() {
  uint32_t count = 1;
  return aten.thread_count(&count) == 0 ? std::min(static_cast<int>(count), aten.max_threads) : 1;
}

void* aten_library() { return aten.library; }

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

void aten_call(void* const* buffers, const int64_t* description) {
  Words words{description};
  const std::span<const int64_t> characters = words.list();
  const std::string name(characters.begin(), characters.end());
  const auto dtype = static_cast<DType>(words.number());
  int64_t room = words.number();
  const int64_t result_count = words.number();
  const std::span<const int64_t> kept = words.list();
  const int64_t argument_count = words.number();

  std::vector<uint64_t> stack(std::max(argument_count, result_count));
  void* const* operands = buffers + 1;
  for (int64_t k = 0; k < argument_count; ++k) stack[k] = stack_word(words, operands);
  if (aten.dispatch(name.c_str(), "", stack.data(), kStackVersion) != 0) {
    throw std::runtime_error(name + " failed in compiled code: it ran out of memory, or did not converge");
  }
  std::vector<Tensor> results;
  for (int64_t k = 0; k < result_count; ++k) results.emplace_back(reinterpret_cast<void*>(stack[k]), aten.release);

  char* destination = static_cast<char*>(buffers[0]);
  for (const int64_t position : kept) {
    const Ints shape = shape_of(results[position]);
    room -= product(shape);
    TX_ASSERT(room >= 0, name, " returned more than was recorded");
    require_success(aten.copy(dense(destination, dtype, shape).get(), results[position].get(), 0));
    destination += product(shape) * size_of(dtype);
  }
  TX_ASSERT(room == 0, name, " returned less than was recorded");
}

}  // namespace tx::runtime
