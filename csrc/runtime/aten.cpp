#include "runtime/aten.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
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
  int32_t (*dtype_of)(void* tensor, int32_t* dtype);
  int32_t (*is_contiguous)(void* tensor, bool* answer);
  int32_t (*memory_of)(void* tensor, void** memory);
  int32_t (*dtypes[kDTypeCount])();
  int32_t (*cpu)();
  void* library;
  int max_threads;
} aten;

thread_local int own_limit = INT32_MAX;

using Tensor = std::unique_ptr<void, int32_t (*)(void*)>;

void require_success(int32_t status) {
  if (status != 0) throw std::runtime_error("ATen failed, most likely for lack of memory");
}

Tensor over(void* memory, DType dtype, std::span<const int64_t> sizes, const int64_t* strides) {
  // A scalar too needs pointers that are not null.
  static constexpr int64_t kNothing = 0;
  if (sizes.empty()) sizes = {&kNothing, size_t{0}}, strides = &kNothing;
  const int32_t code = aten.dtypes[static_cast<int>(dtype)]();
  void* tensor = nullptr;
  require_success(aten.from_blob(memory, std::ssize(sizes), sizes.data(), strides, 0, code, aten.cpu(), 0, &tensor));
  return {tensor, aten.release};
}

Tensor dense(void* memory, DType dtype, const Ints& shape) {
  return over(memory, dtype, shape, Ints(dense_strides(shape)).data());
}

Tensor matrix(void* base, int64_t offset, DType dtype, int64_t rows, int64_t columns, const int64_t* strides) {
  const int64_t sizes[] = {rows, columns};
  return over(static_cast<char*>(base) + offset * size_of(dtype), dtype, sizes, strides);
}

std::span<const int64_t> shape_of(const Tensor& tensor) {
  int64_t rank = 0, *sizes = nullptr;
  require_success(aten.rank_of(tensor.get(), &rank));
  require_success(aten.sizes_of(tensor.get(), &sizes));
  return {sizes, static_cast<size_t>(rank)};
}

bool has_dtype(const Tensor& tensor, DType dtype) {
  int32_t code = 0;
  require_success(aten.dtype_of(tensor.get(), &code));
  return code == aten.dtypes[static_cast<int>(dtype)]();
}

void copy_out(const Tensor& tensor, void* destination, DType dtype, const Ints& shape) {
  bool is_contiguous = false;
  require_success(aten.is_contiguous(tensor.get(), &is_contiguous));
  // A complex tensor may be conjugated lazily.
  if (!is_contiguous || is_opaque(dtype) || !has_dtype(tensor, dtype) || product(shape) == 0)
    return require_success(aten.copy(dense(destination, dtype, shape).get(), tensor.get(), 0));
  void* memory = nullptr;
  require_success(aten.memory_of(tensor.get(), &memory));
  std::memcpy(destination, memory, product(shape) * size_of(dtype));
}

// The dispatcher takes over what these words point to.
uint64_t text_word(const std::string& text) {
  void* handle = nullptr;
  require_success(aten.new_string(text.data(), text.size(), &handle));
  return reinterpret_cast<uintptr_t>(handle);
}

uint64_t list_word(const auto& items, const auto& word_of) {
  void* handle = nullptr;
  require_success(aten.new_list(items.size(), &handle));
  for (const auto& item : items) require_success(aten.append(handle, word_of(item)));
  return reinterpret_cast<uintptr_t>(handle);
}

uint64_t stack_word(const KernelArgument& argument) {
  const std::span<const int64_t> numbers = argument.numbers;
  switch (argument.kind) {
    case AtenArgument::Kind::None: break;
    case AtenArgument::Kind::Integer: return numbers[0];
    case AtenArgument::Kind::Tensor:
      return reinterpret_cast<uintptr_t>(
          dense(argument.memory, argument.dtype, {numbers.begin(), numbers.end()}).release());
    case AtenArgument::Kind::List: return list_word(numbers, std::identity());
    case AtenArgument::Kind::String: return text_word({numbers.begin(), numbers.end()});
  }
  return 0;
}

uint64_t stack_word(const DirectArgument& argument, const DirectCall& call, std::span<void* const> buffers) {
  const auto word_of = [&](const DirectArgument& item) { return stack_word(item, call, buffers); };
  switch (argument.kind) {
    case DirectArgument::Kind::Word: break;
    case DirectArgument::Kind::Operand: {
      const DirectCall::Slot& slot = call.operands[argument.word];
      return reinterpret_cast<uintptr_t>(
          over(buffers[argument.word], slot.dtype, slot.shape, slot.strides.data()).release());
    }
    case DirectArgument::Kind::Text: return text_word(argument.text);
    case DirectArgument::Kind::List: return list_word(argument.items, word_of);
    case DirectArgument::Kind::Optional:
      return argument.items.empty() ? 0 : reinterpret_cast<uintptr_t>(new uint64_t(word_of(argument.items[0])));
  }
  return argument.word;
}

std::vector<Tensor> results_on(const std::vector<uint64_t>& stack, size_t count) {
  std::vector<Tensor> results;
  results.reserve(count);
  for (size_t k = 0; k < count; ++k) results.emplace_back(reinterpret_cast<void*>(stack[k]), aten.release);
  return results;
}

}  // namespace

void connect_aten(const std::string& library_path, int max_threads) {
  void* const library = dlopen(library_path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(str("torch has not loaded ", library_path));
  aten.library = library;
  aten.max_threads = max_threads;
  find_in_aten(aten.from_blob, "aoti_torch_create_tensor_from_blob");
  find_in_aten(aten.release, "aoti_torch_delete_tensor_object");
  find_in_aten(aten.mm_out, "aoti_torch_cpu_mm_out");
  find_in_aten(aten.thread_count, "torch_get_num_threads");
  find_in_aten(aten.dispatch, "torch_call_dispatcher");
  find_in_aten(aten.new_list, "torch_new_list_reserve_size");
  find_in_aten(aten.append, "torch_list_push_back");
  find_in_aten(aten.new_string, "torch_new_string_handle");
  find_in_aten(aten.rank_of, "aoti_torch_get_dim");
  find_in_aten(aten.sizes_of, "aoti_torch_get_sizes");
  find_in_aten(aten.copy, "aoti_torch_copy_");
  find_in_aten(aten.dtype_of, "aoti_torch_get_dtype");
  find_in_aten(aten.is_contiguous, "aoti_torch_is_contiguous");
  find_in_aten(aten.memory_of, "aoti_torch_get_data_ptr");
  for (int k = 0; k < kDTypeCount; ++k)
    find_in_aten(aten.dtypes[k], str("aoti_torch_dtype_", name_of(static_cast<DType>(k))).c_str());
  find_in_aten(aten.cpu, "aoti_torch_device_type_cpu");
}

int aten_thread_count() {
  uint32_t count = 1;
  return aten.thread_count(&count) == 0 ? std::min({static_cast<int>(count), aten.max_threads, own_limit}) : 1;
}

void limit_threads(int count) { own_limit = count; }

void* aten_library() { return aten.library; }

void* aten_symbol(const char* name, bool is_required) {
  void* const symbol = dlsym(aten.library, name);
  if (symbol || !is_required) return symbol;
  throw std::runtime_error(str("this torch lacks ", name, "; torch_ext needs torch 2.11 or later"));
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

void aten_call(const KernelCall& call) {
  std::vector<uint64_t> stack(std::max<size_t>(call.arguments.size(), call.result_count));
  for (size_t k = 0; k < call.arguments.size(); ++k) stack[k] = stack_word(call.arguments[k]);
  if (aten.dispatch(call.name.c_str(), "", stack.data(), kStackVersion) != 0) {
    throw std::runtime_error(call.name + " failed in compiled code: it ran out of memory, or did not converge");
  }
  const std::vector<Tensor> results = results_on(stack, call.result_count);
  char* destination = static_cast<char*>(call.result);
  int64_t room = call.elements;
  for (const int64_t position : call.kept) {
    const std::span<const int64_t> sizes = shape_of(results[position]);
    const Ints shape(sizes.begin(), sizes.end());
    room -= product(shape);
    TX_ASSERT(room >= 0, call.name, " returned more than was recorded");
    copy_out(results[position], destination, call.dtype, shape);
    destination += product(shape) * size_of(call.dtype);
  }
  TX_ASSERT(room == 0, call.name, " returned less than was recorded");
}

bool try_direct_call(const DirectCall& call, std::span<void* const> buffers) {
  std::vector<uint64_t> stack(std::max(call.arguments.size(), call.results.size()));
  for (size_t k = 0; k < call.arguments.size(); ++k) stack[k] = stack_word(call.arguments[k], call, buffers);
  if (aten.dispatch(call.name.c_str(), call.overload.c_str(), stack.data(), kStackVersion) != 0) return false;
  const std::vector<Tensor> results = results_on(stack, call.results.size());
  for (size_t k = 0; k < results.size(); ++k) {
    const DirectCall::Slot& slot = call.results[k];
    if (!has_dtype(results[k], slot.dtype) || !std::ranges::equal(shape_of(results[k]), slot.shape)) return false;
  }
  for (size_t k = 0; k < results.size(); ++k)
    copy_out(results[k], buffers[call.operands.size() + k], call.results[k].dtype, call.results[k].shape);
  return true;
}

}  // namespace tx::runtime
