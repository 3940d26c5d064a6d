// Checks, at each call of a compiled function, that Python's state is what it was. A model has thousands of these.
#pragma once

#include <cmath>

#include "bindings/bindings.h"

namespace tx::bindings {

class StateGuards {
 public:
  // `missing` stands for a value that is absent.
  explicit StateGuards(py::object missing) : missing_(std::move(missing)) {}

  enum class Kind { Item, Attribute, Size, Items, Result };

  void add(Kind kind, py::object holder, py::object key, py::object expected) {
    guards_.push_back({kind, std::move(holder), std::move(key), std::move(expected)});
  }

  bool hold() const {
    return std::ranges::all_of(guards_, [&](const Guard& guard) { return holds(guard); });
  }

  // For the garbage collector: a guard may refer to the function that owns it.
  int traverse(visitproc visit, void* arg) const {
    for (const Guard& guard : guards_) {
      for (const py::object* held : {&guard.holder, &guard.key, &guard.expected}) Py_VISIT(held->ptr());
    }
    return 0;
  }
  void clear() { std::exchange(guards_, {}); }

 private:
  struct Guard {
    Kind kind;
    py::object holder, key, expected;
  };

  static bool is_same(PyObject* first, PyObject* second) {
    if (first == second) return true;
    if (Py_TYPE(first) != Py_TYPE(second)) return false;
    if (PyFloat_CheckExact(first)) {
      const double a = PyFloat_AS_DOUBLE(first), b = PyFloat_AS_DOUBLE(second);
      return a == b && std::signbit(a) == std::signbit(b);
    }
    return (PyLong_CheckExact(first) || PyUnicode_CheckExact(first)) &&
           PyObject_RichCompareBool(first, second, Py_EQ) == 1;
  }

  // Takes over `found`, which is null after a failed look-up.
  bool is_expected(PyObject* found, const Guard& guard) const {
    const auto owned = py::reinterpret_steal<py::object>(found);
    if (!found) PyErr_Clear();
    return is_same(found ? found : missing_.ptr(), guard.expected.ptr());
  }

  static bool has_items(PyObject* holder, PyObject* expected) {
    const Py_ssize_t count = PyList_GET_SIZE(expected);
    if (PyDict_Check(holder)) {
      PyObject* key;
      for (Py_ssize_t position = 0, k = 0; k < count && PyDict_Next(holder, &position, &key, nullptr); ++k) {
        if (!is_same(key, PyList_GET_ITEM(expected, k))) return false;
      }
      return PyDict_GET_SIZE(holder) == count;
    }
    Py_ssize_t k = 0;
    for (const py::handle item : py::handle(holder)) {
      if (k == count || !is_same(item.ptr(), PyList_GET_ITEM(expected, k++))) return false;
    }
    return k == count;
  }

  bool holds(const Guard& guard) const {
    PyObject *const holder = guard.holder.ptr(), *const key = guard.key.ptr();
    switch (guard.kind) {
      case Kind::Item:
        return is_expected(
            PyDict_Check(holder) ? Py_XNewRef(PyDict_GetItemWithError(holder, key)) : PyObject_GetItem(holder, key),
            guard);
      case Kind::Attribute: return is_expected(PyObject_GenericGetAttr(holder, key), guard);
      case Kind::Result: return is_expected(PyObject_CallNoArgs(holder), guard);
      case Kind::Size: return py::len(guard.holder) == guard.expected.cast<size_t>();
      case Kind::Items: return has_items(holder, guard.expected.ptr());
    }
    return false;
  }

  py::object missing_;
  std::vector<Guard> guards_;
};

}  // namespace tx::bindings
