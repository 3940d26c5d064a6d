#include "bindings/guards.h"

namespace tx::bindings {
namespace {

void take_part_in_collection(PyHeapTypeObject* heap_type) {
  PyTypeObject* const type = &heap_type->ht_type;
  type->tp_flags |= Py_TPFLAGS_HAVE_GC;
  type->tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return py::detail::is_holder_constructed(self) ? py::cast<StateGuards&>(py::handle(self)).traverse(visit, arg) : 0;
  };
  type->tp_clear = [](PyObject* self) {
    if (py::detail::is_holder_constructed(self)) py::cast<StateGuards&>(py::handle(self)).clear();
    return 0;
  };
}

}  // namespace

void bind_guards(py::module_& module) {
  using Kind = StateGuards::Kind;
  const auto keyed = [](Kind kind) {
    return [kind](StateGuards& self, py::object holder, py::object key, py::object expected) {
      self.add(kind, holder, key, expected);
    };
  };
  py::class_<StateGuards>(module, "Guards", py::custom_type_setup(take_part_in_collection))
      .def(py::init<py::object>())
      .def("add_item", keyed(Kind::Item))
      .def("add_attribute", keyed(Kind::Attribute))
      .def("add_size",
           [](StateGuards& self, py::object holder, py::int_ size) { self.add(Kind::Size, holder, {}, size); })
      .def("add_items",
           [](StateGuards& self, py::object holder, py::list items) { self.add(Kind::Items, holder, {}, items); })
      .def("add_result", [](StateGuards& self, py::object function,
                            py::object expected) { self.add(Kind::Result, function, {}, expected); })
      .def("hold", &StateGuards::hold);
}

}  // namespace tx::bindings
