#include "bindings/tensors.h"
#include "device/quick_ops.h"

namespace tx::bindings {
namespace {

using device::Storage;

py::object to_tensor(std::shared_ptr<Storage> storage) {
  void* tensor = nullptr;
  if (exchange->managed_to_python(device::tensor_over(std::move(storage)), &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

std::optional<device::QuickOperand> to_operand(PyObject* object) {
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (const std::optional<dlpack::Tensor> tensor = borrow_tensor(object)) return *tensor;
  return std::nullopt;
}

// `self` is (op, general kernel).
PyObject* quick_kernel(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  try {
    if (count == 2 && (!keywords || PyTuple_GET_SIZE(keywords) == 0)) {
      const auto left = to_operand(args[0]), right = to_operand(args[1]);
      if (left && right && std::holds_alternative<dlpack::Tensor>(*left)) {
        const auto op = static_cast<Op>(PyLong_AsLong(PyTuple_GET_ITEM(self, 0)));
        if (auto result = device::record_quickly(op, std::get<dlpack::Tensor>(*left), *right, user_line())) {
          return to_tensor(std::move(result)).release().ptr();
        }
      }
    }
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(PyTuple_GET_ITEM(self, 1), args, count, keywords);
}

// torch asks the device's guard for its type while an exception is unwinding out of a backward hook. Calling
// Python code then aborts the process, so this puts the exception aside. `self` is (answer, list for it).
PyObject* answer_despite_error(PyObject* self, PyObject*) {
  if (PyErr_Occurred()) {
    const py::error_already_set error;
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    PyList_Append(PyTuple_GET_ITEM(self, 1), error.value().ptr());
  }
  return Py_NewRef(PyTuple_GET_ITEM(self, 0));
}

PyMethodDef kQuickKernel = {"quick_kernel", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(quick_kernel)),
                            METH_FASTCALL | METH_KEYWORDS, nullptr};
PyMethodDef kAnswerDespiteError = {"answer_despite_error", answer_despite_error, METH_NOARGS, nullptr};

}  // namespace

void bind_device(py::module_& module) {
  py::class_<Storage, std::shared_ptr<Storage>>(module, "Storage")
      .def(py::init(&Storage::create), "value"_a, "strides"_a)
      .def_static("find", &Storage::find, "address"_a)
      .def_static("pending", &Storage::pending)
      .def_property(
          "value", [](const Storage& storage) { return storage.value; },
          [](Storage& storage, Value value) { std::swap(storage.value, value); })
      .def_readwrite("strides", &Storage::strides)
      .def_property(
          "failure", [](const Storage& storage) { return from_payload(storage.failure); },
          [](Storage& storage, py::handle failure) { storage.failure = to_payload(failure); })
      .def_property(
          "sharding", [](const Storage& storage) { return from_payload(storage.sharding); },
          [](Storage& storage, py::handle sharding) { storage.sharding = to_payload(sharding); })
      .def_property(
          "layout", [](const Storage& storage) { return from_payload(storage.layout); },
          [](Storage& storage, py::handle layout) { storage.layout = to_payload(layout); })
      .def_property(
          "alias", [](const Storage& storage) { return from_payload(storage.alias); },
          [](Storage& storage, py::handle alias) { storage.alias = to_payload(alias); })
      .def_property_readonly("address", &Storage::address)
      .def("tensor", &to_tensor);

  module.def("is_sync_due", &device::is_sync_due);
  module.def("note_sync", &device::note_sync);
  module.def(
      "connect_tensors",
      [](const py::type& type, const py::capsule& api) {
        tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
        exchange = api.get_pointer<dlpack::ExchangeApi>();
        if (exchange->major_version != 1)
          throw std::runtime_error("this torch has a DLPack that torch_ext does not know");
      },
      "tensor_type"_a, "exchange_api"_a);
  module.def(
      "quick_kernel", [](int op, py::handle general) { return c_function(kQuickKernel, py::make_tuple(op, general)); },
      "op"_a, "general"_a);
  module.def(
      "answer_despite_error",
      [](py::handle answer, const py::list& errors) {
        return c_function(kAnswerDespiteError, py::make_tuple(answer, errors));
      },
      "answer"_a, "errors"_a);
}

}  // namespace tx::bindings
