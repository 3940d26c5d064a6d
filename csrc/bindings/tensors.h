// Reads and makes torch's tensors through DLPack.
#pragma once

#include "bindings/bindings.h"
#include "device/dlpack.h"

namespace tx::bindings {

inline const dlpack::ExchangeApi* exchange = nullptr;
inline PyTypeObject* tensor_type = nullptr;

// Nothing unless it is a tensor that DLPack can describe.
inline std::optional<dlpack::Tensor> borrow_tensor(PyObject* object) {
  dlpack::Tensor tensor;
  if (PyObject_TypeCheck(object, tensor_type) && exchange->borrow_from_python(object, &tensor) == 0) return tensor;
  PyErr_Clear();
  return std::nullopt;
}

inline py::object to_python(dlpack::ManagedTensor* owned) {
  void* tensor = nullptr;
  if (exchange->managed_to_python(owned, &tensor) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(tensor));
}

// Makes a function that is written against the C API, where pybind11's call would cost as much as its work.
inline py::object c_function(PyMethodDef& definition, const py::tuple& self) {
  return py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

}  // namespace tx::bindings
