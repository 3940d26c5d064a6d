// Checks the signature of a call that has been made before, and runs its program, without entering Python.
#include "bindings/guards.h"
#include "bindings/python_host.h"
#include "bindings/tensors.h"
#include "runtime/invocation.h"

namespace tx::bindings {
namespace {

// The fields of a call's entry in the table. See `_frontend/repeated_calls.py`.
enum Field { kGuards, kCaptured, kCapturedKey, kInvocation, kInputs, kAllocators, kSymbols, kHandlers, kFinish };

PyObject* parameter_type = nullptr;

template <class T>
void append_bytes(std::string& key, const T& item) {
  key.append(reinterpret_cast<const char*>(&item), sizeof item);
}

bool append_tensor(std::string& key, PyObject* object) {
  static PyObject* const flags[] = {PyUnicode_InternFromString("requires_grad"), PyUnicode_InternFromString("is_conj"),
                                    PyUnicode_InternFromString("is_neg")};
  const std::optional<dlpack::Tensor> tensor = borrow_tensor(object);
  if (!tensor || tensor->device_type != dlpack::kCpu || !tensor->data) return false;
  append_bytes(key, tensor->dtype), append_bytes(key, tensor->rank);
  for (int k = 0; k < tensor->rank; ++k) append_bytes(key, tensor->shape[k]), append_bytes(key, tensor->strides[k]);
  for (PyObject* const flag : flags) {
    const auto answer = py::reinterpret_steal<py::object>(flag == flags[0] ? PyObject_GetAttr(object, flag)
                                                                           : PyObject_CallMethodNoArgs(object, flag));
    if (!answer) throw py::error_already_set();
    if (flag != flags[0] && answer.ptr() == Py_True) return false;
    key += answer.ptr() == Py_True ? 'y' : 'n';
  }
  return true;
}

// Nothing unless each is a dense CPU tensor that has elements, a float, an int, a bool or None.
std::optional<std::string> key_of(PyObject* tuple) {
  std::string key;
  for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(tuple); ++k) {
    PyObject* const item = PyTuple_GET_ITEM(tuple, k);
    append_bytes(key, Py_TYPE(item));
    if (Py_TYPE(item) == tensor_type || reinterpret_cast<PyObject*>(Py_TYPE(item)) == parameter_type) {
      Py_ssize_t first = 0;
      while (PyTuple_GET_ITEM(tuple, first) != item) ++first;
      append_bytes(key, first);
      if (!append_tensor(key, item)) return std::nullopt;
    } else if (PyLong_CheckExact(item) || PyBool_Check(item)) {
      int overflow;
      append_bytes(key, PyLong_AsLongLongAndOverflow(item, &overflow));
      if (overflow) return std::nullopt;
    } else if (!PyFloat_CheckExact(item) && item != Py_None) {
      return std::nullopt;
    }
  }
  return key;
}

uintptr_t address_of(PyObject* object) {
  const dlpack::Tensor tensor = borrow_tensor(object).value();
  return reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
}

py::handle field(PyObject* entry, Field position) { return PyTuple_GET_ITEM(entry, position); }

bool serves(PyObject* entry) {
  for (const py::handle guards : py::reinterpret_borrow<py::tuple>(field(entry, kGuards))) {
    if (!guards.cast<const StateGuards&>().hold()) return false;
  }
  return true;
}

py::object call_again(PyObject* modes, PyObject* table, PyObject* args) {
  const auto not_served = py::reinterpret_borrow<py::object>(Py_NotImplemented);
  // Under one of torch's modes, even asking a tensor for a flag runs the user's code.
  if (!PyDict_GET_SIZE(table) || !py::handle(modes).cast<const StateGuards&>().hold()) return not_served;
  const std::optional<std::string> key = key_of(args);
  const auto entry =
      py::reinterpret_borrow<py::object>(key ? PyDict_GetItemWithError(table, py::bytes(*key).ptr()) : nullptr);
  if (!entry || !serves(entry.ptr())) return not_served;
  if (key_of(field(entry.ptr(), kCaptured).ptr()) != field(entry.ptr(), kCapturedKey).cast<std::string_view>())
    return not_served;

  std::vector<uintptr_t> addresses;
  std::vector<double> floats(PyTuple_GET_SIZE(args));
  for (const py::handle input : py::reinterpret_borrow<py::tuple>(field(entry.ptr(), kInputs))) {
    const Py_ssize_t position = PyLong_CheckExact(input.ptr()) ? PyLong_AsSsize_t(input.ptr()) : -1;
    PyObject* const given = position < 0 ? input.ptr() : PyTuple_GET_ITEM(args, position);
    addresses.push_back(PyFloat_CheckExact(given)
                            ? reinterpret_cast<uintptr_t>(&(floats[position] = PyFloat_AS_DOUBLE(given)))
                            : address_of(given));
  }
  py::list outputs;
  for (const py::handle allocate : py::reinterpret_borrow<py::tuple>(field(entry.ptr(), kAllocators))) {
    const py::object output = allocate();
    outputs.append(output), addresses.push_back(address_of(output.ptr()));
  }
  const auto& invocation = field(entry.ptr(), kInvocation).cast<const runtime::Invocation&>();
  const Ints symbols = field(entry.ptr(), kSymbols).cast<Ints>();
  {
    PythonHost host(field(entry.ptr(), kHandlers));
    invocation.run(addresses, symbols, host);
  }
  return field(entry.ptr(), kFinish)(outputs);
}

// `self` is (guards of torch's modes, table). The program has no effect, so after an error the usual path repeats it.
PyObject* repeat_call(PyObject* self, PyObject* args) {
  try {
    return call_again(PyTuple_GET_ITEM(self, 0), PyTuple_GET_ITEM(self, 1), args).release().ptr();
  } catch (py::error_already_set& error) {
    if (error.matches(PyExc_Exception)) Py_RETURN_NOTIMPLEMENTED;
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    Py_RETURN_NOTIMPLEMENTED;
  }
}

PyMethodDef kRepeatCall = {"repeat_call", repeat_call, METH_O, nullptr};

}  // namespace

void bind_repeated_calls(py::module_& module) {
  module.def(
      "call_key",
      [](const py::tuple& values) {
        const std::optional<std::string> key = key_of(values.ptr());
        return key ? std::optional(py::bytes(*key)) : std::nullopt;
      },
      "values"_a);
  module.def(
      "call_repeater",
      [](py::handle modes, const py::dict& table, const py::type& parameter) {
        parameter_type = parameter.ptr();
        return c_function(kRepeatCall, py::make_tuple(modes, table));
      },
      "modes"_a, "table"_a, "parameter_type"_a);
}

}  // namespace tx::bindings
