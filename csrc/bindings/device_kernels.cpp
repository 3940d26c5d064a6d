// The device's kernels. A call whose signature has been seen goes onto the tape without entering Python.
#include <cmath>

#include "bindings/tensors.h"
#include "device/tape.h"
#include "ir/structure.h"

namespace tx::bindings {
namespace {

using device::Expansion;
using device::StoragePtr;

constexpr size_t kMaxReplies = 1 << 14;
// A number up to float16's largest fits every dtype in which it can be data.
constexpr double kLargestData = 65504;

// What an argument is to an expansion, unless it is one of the inputs, which count from 0.
enum Role { kConstant = -1, kNumber = -2, kEmpty = -3 };

// What a kernel does for one signature. See `_device/expansions.py`.
struct Reply {
  // A tensor that the op returns: an argument, a product, or None.
  struct Result {
    int argument, product;
    Ints shape, strides;
  };

  std::shared_ptr<const Expansion> expansion;  // null if Python must record the op
  std::vector<Result> results;
  py::object container;  // tuple, list or None
  int seeds = 0;
  Location line;  // the one that its checks name
};

struct Kernel {
  std::string name;
  py::object general, expand;
  Ints number_positions;  // of the parameters whose numbers are data
  py::set number_names;
  py::object on_write;  // unless it is None, it gets the first argument after each call
};

// All are guarded by the GIL, and never destroyed, as they outlive the interpreter.
struct Shared {
  std::unordered_map<std::string, std::shared_ptr<const Reply>> replies;
  py::object current_options, default_dtype, new_seed;
  py::tuple hashed_types;
  py::dict option_numbers;
  py::object last_options;
  int64_t last_number = 0;
};
Shared& shared_state() {
  static Shared& state = *new Shared;
  return state;
}
thread_local bool is_in_python = false;

py::object result_of(py::handle function) {
  PyObject* const result = PyObject_CallNoArgs(function.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

int64_t number_of_options() {
  if (const py::object options = result_of(shared_state().current_options); !options.is(shared_state().last_options)) {
    shared_state().last_number =
        shared_state().option_numbers.attr("setdefault")(options, shared_state().option_numbers.size()).cast<int64_t>();
    shared_state().last_options = options;
  }
  return shared_state().last_number;
}

// The arguments of one call, flat.
class Arguments {
 public:
  std::string key;
  std::vector<PyObject*> objects;
  std::vector<int> roles;
  std::vector<StoragePtr> storages;  // null for a number that a CPU tensor holds
  Values leaves;                     // for those
  std::vector<double> numbers;

  // False unless each can be a part of a signature.
  bool read(const Kernel& kernel, PyObject* const* args, Py_ssize_t count, PyObject* keywords, bool takes_numbers) {
    key.reserve(256), objects.reserve(8), roles.reserve(8);
    key = kernel.name;
    add(number_of_options()), add(reinterpret_cast<intptr_t>(result_of(shared_state().default_dtype).ptr())),
        add(count);
    for (Py_ssize_t k = 0; k < count; ++k) {
      if (!read(args[k], takes_numbers && contains(kernel.number_positions, k))) return false;
    }
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
      PyObject* const name = PyTuple_GET_ITEM(keywords, k);
      if (!read_text(name) || !read(args[count + k], takes_numbers && kernel.number_names.contains(py::handle(name))))
        return false;
    }
    return true;
  }

 private:
  void add(int64_t number) { append_number(key, number); }

  void add(std::span<const int64_t> list) {
    add(std::ssize(list));
    for (const int64_t number : list) add(number);
  }

  bool note(PyObject* object, char kind, int role) {
    key += kind;
    objects.push_back(object), roles.push_back(role);
    return true;
  }

  bool read_text(PyObject* object) {
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
    if (!text) return PyErr_Clear(), false;
    key += 's';
    add(size), key.append(text, size);
    return true;
  }

  bool read(PyObject* object, bool is_data) {
    if (PyObject_TypeCheck(object, tensor_type)) return read_tensor(object, is_data);
    if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
      key += '[';
      add(PySequence_Fast_GET_SIZE(object));
      return std::ranges::all_of(std::span(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object)),
                                 [&](PyObject* item) { return read(item, is_data); });
    }
    if (PyFloat_CheckExact(object) || PyLong_CheckExact(object)) return read_number(object, is_data);
    if (object == Py_None || PyBool_Check(object))
      return note(object, object == Py_None ? 'n' : object == Py_True ? 'y' : 'x', kConstant);
    if (PyUnicode_CheckExact(object)) return read_text(object) && note(object, 's', kConstant);
    for (size_t k = 0; k < shared_state().hashed_types.size(); ++k) {
      if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != PyTuple_GET_ITEM(shared_state().hashed_types.ptr(), k))
        continue;
      return note(object, static_cast<char>('0' + k), kConstant), add(PyObject_Hash(object)), true;
    }
    return false;
  }

  bool read_number(PyObject* object, bool is_data) {
    const bool is_float = PyFloat_CheckExact(object);
    int overflow = 0;
    const int64_t integer = is_float ? 0 : PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow) return false;
    const double number = is_float ? PyFloat_AS_DOUBLE(object) : static_cast<double>(integer);
    // A division by the int 0 has a check that others lack.
    if (is_data && std::abs(number) <= kLargestData && (is_float || integer != 0))
      return numbers.push_back(number), note(object, is_float ? 'F' : 'I', kNumber);
    return note(object, is_float ? 'f' : 'i', kConstant), add(is_float ? std::bit_cast<int64_t>(number) : integer),
           true;
  }

  bool read_tensor(PyObject* object, bool is_data) {
    static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
    const std::optional<dlpack::Tensor> tensor = borrow_tensor(object);
    if (!tensor) return false;
    const std::span<const int64_t> shape(tensor->shape, tensor->rank), strides(tensor->strides, tensor->rank);
    if (tensor->device_type == dlpack::kExtensionDevice && std::ranges::count(shape, 0)) {
      note(object, 'e', kEmpty);
      return add(tensor->dtype.code), add(tensor->dtype.bits), add(shape), add(strides), true;
    }
    if (!tensor->data) return false;
    const auto negates = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(object, is_neg));
    if (negates.ptr() != Py_False) return PyErr_Clear(), false;
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor->data) + tensor->byte_offset;
    if (tensor->device_type == dlpack::kCpu)
      return is_data && tensor->rank == 0 && read_scalar(object, *tensor, address);

    StoragePtr storage = device::Storage::find(address);
    if (!storage || !storage->is_plain()) return false;
    const Type& type = storage->type();
    if (tensor->dtype != dlpack::kDataTypes[static_cast<int>(type.dtype)] || type.dtype > DType::BFloat16) return false;
    const auto input = static_cast<int>(std::ranges::find(storages, storage) - storages.begin());
    note(object, 't', input);
    add(input), add(static_cast<int64_t>(address - storage->address()));
    add(shape), add(strides);
    if (input < std::ssize(storages)) return true;
    add(static_cast<int>(type.dtype)), add(storage->strides), add(type.rank());
    for (const Size& size : type.shape) add(size);
    storages.push_back(std::move(storage));
    return true;
  }

  bool read_scalar(PyObject* object, const dlpack::Tensor& tensor, uintptr_t address) {
    for (const DType dtype : {DType::Float32, DType::Float64, DType::Int64}) {
      if (tensor.dtype != dlpack::kDataTypes[static_cast<int>(dtype)]) continue;
      const Bits bits = dtype == DType::Float32 ? bits_of(*reinterpret_cast<float*>(address), dtype)
                                                : *reinterpret_cast<int64_t*>(address);
      Builder builder;
      builder.location = user_line();
      leaves.push_back(builder.data({dtype, {}}, Origin::ScalarTensor, bits, {}, nullptr));
      note(object, 'c', static_cast<int>(storages.size()));
      add(static_cast<int>(dtype)), storages.emplace_back();
      return true;
    }
    return false;
  }
};

// The ops that a kernel's Python code calls are parts of its own op.
py::object call_python(py::handle function, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  const bool outer = std::exchange(is_in_python, true);
  PyObject* const result = PyObject_Vectorcall(function.ptr(), args, count, keywords);
  is_in_python = outer;
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

std::shared_ptr<const Reply> reply_to(const Kernel& kernel, Arguments& call, const Location& line,
                                      PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  auto known = shared_state().replies.find(call.key);
  if (known != shared_state().replies.end() && known->second->line && known->second->line != line) {
    append_number(call.key, reinterpret_cast<intptr_t>(line.get()));
    known = shared_state().replies.find(call.key);
  }
  if (known != shared_state().replies.end()) return known->second;

  const py::object roles = py::cast(call.roles);
  std::vector<PyObject*> all = {roles.ptr()};
  all.insert(all.end(), args, args + count + (keywords ? PyTuple_GET_SIZE(keywords) : 0));
  const py::object made = call_python(kernel.expand, all.data(), count + 1, keywords);
  if (made.is_none()) return nullptr;
  auto reply = std::make_shared<Reply>(made.cast<Reply>());
  if (reply->expansion && reply->expansion->has_effects) reply->line = line;
  if (shared_state().replies.size() >= kMaxReplies) std::exchange(shared_state().replies, {});
  return shared_state().replies[call.key] = reply;
}

py::object append_to_tape(const Reply& reply, Arguments& call, Location line) {
  for (int k = 0; k < reply.seeds; ++k) call.leaves.push_back(shared_state().new_seed().cast<Value>());
  const std::vector<StoragePtr> products =
      device::tape().append(reply.expansion, call.storages, call.leaves, call.numbers, std::move(line));
  const auto object_of = [&](const Reply::Result& result) -> py::object {
    if (result.argument >= 0) return py::reinterpret_borrow<py::object>(call.objects[result.argument]);
    if (result.product < 0) return py::none();
    return to_python(device::tensor_over(products[result.product], result.shape, result.strides));
  };
  if (reply.container.is_none()) return object_of(reply.results[0]);
  py::list results;
  for (const Reply::Result& result : reply.results) results.append(object_of(result));
  return reply.container(results);
}

bool writes_linked_storage(const device::Expansion& expansion, const Arguments& call) {
  return std::ranges::any_of(expansion.products, [&](const device::Expansion::Product& product) {
    return product.input >= 0 && call.storages[product.input] && call.storages[product.input]->memory;
  });
}

py::object record(const Kernel& kernel, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  // If its numbers cannot be data, their values are a part of the signature.
  for (bool takes_numbers = true; !is_in_python && !device::is_sync_due(); takes_numbers = false) {
    Arguments call;
    if (!call.read(kernel, args, count, keywords, takes_numbers)) break;
    Location line = user_line();
    const std::shared_ptr<const Reply> reply = reply_to(kernel, call, line, args, count, keywords);
    if (reply && reply->expansion) {
      if (writes_linked_storage(*reply->expansion, call)) break;
      return append_to_tape(*reply, call, std::move(line));
    }
    if (call.numbers.empty()) break;
  }
  return call_python(kernel.general, args, count, keywords);
}

// `self` holds a capsule of the kernel.
PyObject* run_kernel(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  try {
    const Kernel& kernel = *static_cast<Kernel*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(self, 0), nullptr));
    py::object result = record(kernel, args, count, keywords);
    if (!kernel.on_write.is_none()) kernel.on_write(py::handle(args[0]));
    return result.release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef kRunKernel = {"device_kernel", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_kernel)),
                          METH_FASTCALL | METH_KEYWORDS, nullptr};

}  // namespace

void bind_device_kernels(py::module_& module) {
  using Product = std::tuple<Value, Ints, int>;
  using Result = std::tuple<int, int, Ints, Ints>;
  py::class_<Reply>(module, "Reply")
      .def(py::init<>())
      .def(py::init([](Values inputs, const std::vector<Product>& products, const std::vector<Effect>& effects,
                       const std::vector<double>& probes, const std::vector<Result>& results, py::object container,
                       int seeds) {
             std::vector<Expansion::Product> made;
             for (const auto& [value, strides, input] : products) made.push_back({value, strides, input});
             Reply reply{Expansion::create(std::move(inputs), made, nodes_of(effects), probes), {}, container, seeds};
             for (const auto& [argument, product, shape, strides] : results)
               reply.results.push_back({argument, product, shape, strides});
             return reply;
           }),
           "inputs"_a, "products"_a, "effects"_a, "probes"_a, "results"_a, "container"_a, "seeds"_a);
  module.def(
      "device_kernel",
      [](const std::string& name, py::object general, py::object expand, Ints positions, py::set names,
         py::object on_write) {
        const py::capsule kernel(new Kernel{name + '\0', general, expand, std::move(positions), names, on_write},
                                 [](void* held) { delete static_cast<Kernel*>(held); });
        return c_function(kRunKernel, py::make_tuple(kernel));
      },
      "name"_a, "general"_a, "expand"_a, "number_positions"_a, "number_names"_a, "on_write"_a = py::none());
  module.def(
      "connect_device_kernels",
      [](py::object current_options, py::object default_dtype, py::object new_seed, py::tuple hashed_types) {
        shared_state().current_options = current_options, shared_state().default_dtype = default_dtype;
        shared_state().new_seed = new_seed, shared_state().hashed_types = hashed_types;
      },
      "current_options"_a, "default_dtype"_a, "new_seed"_a, "hashed_types"_a);
  module.def("forget_expansions", [] { std::exchange(shared_state().replies, {}); });
  module.def("set_expanding", [](bool value) { device::is_expanding = value; }, "is_expanding"_a);
}

}  // namespace tx::bindings
