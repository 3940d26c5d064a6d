#include "bindings/bindings.h"
#include "ir/resize.h"
#include "ir/size_guards.h"

namespace tx::bindings {
namespace {

// Never released.
PyObject *size_class = nullptr, *size_with_handle = nullptr;

struct Shapes {
  std::vector<Sizes> shapes;
};

// Over symbols, and over variables that stand for integers which only the running program knows.
struct Polynomial {
  symbolic::Expr expr;

  // The size that multiplies each product of variables, which are given by their numbers.
  std::map<Ints, Size> terms() const {
    std::map<Ints, Size> terms;
    if (expr.constant != 0) terms[{}] = expr.constant;
    for (const symbolic::Term& term : expr.terms) {
      Ints variables;
      Size factor = term.coefficient;
      for (const symbolic::AtomPtr& atom : term.factors) {
        if (atom->kind == symbolic::AtomKind::Variable) {
          variables.push_back(atom->number);
        } else {
          factor *= Size(symbolic::Expr(atom));
        }
      }
      terms[variables] += factor;
    }
    return terms;
  }
};

void bind_polynomial(py::module_& module) {
  py::class_<Polynomial>(module, "Polynomial")
      .def(py::init([](const Size& size) { return Polynomial{size.expr()}; }), "size"_a)
      .def_static("new_variable", [] { return Polynomial{symbolic::new_variable("")}; })
      .def("__add__",
           [](const Polynomial& left, const Polynomial& right) { return Polynomial{left.expr + right.expr}; })
      .def("__mul__",
           [](const Polynomial& left, const Polynomial& right) { return Polynomial{left.expr * right.expr}; })
      .def(
          "exact_quotient",
          [](const Polynomial& dividend, const Polynomial& divisor) {
            const std::optional<symbolic::Expr> whole = symbolic::exact_quotient(dividend.expr, divisor.expr);
            return whole ? std::optional(Polynomial{*whole}) : std::nullopt;
          },
          "divisor"_a)
      .def("terms", [](const Polynomial& self) {
        const std::map<Ints, Size> terms = self.terms();
        return std::vector<std::pair<Ints, Size>>(terms.begin(), terms.end());
      });
}

}  // namespace

bool load_size(py::handle source, Size& size) {
  if (!PyLong_Check(source.ptr()) && size_class &&
      PyType_IsSubtype(Py_TYPE(source.ptr()), reinterpret_cast<PyTypeObject*>(size_class))) {
    if (const py::object handle = py::getattr(source.attr("node"), "_handle", py::none()); !handle.is_none()) {
      size = Size::from_key(PyLong_AsVoidPtr(handle.ptr()));
      return true;
    }
  }
  py::detail::make_caster<int64_t> number;
  if (!number.load(source, true)) return false;
  size = static_cast<int64_t>(number);
  return true;
}

py::handle cast_size(const Size& size) {
  if (!size.is_symbolic()) return PyLong_FromLongLong(size);
  return py::handle(size_with_handle)(reinterpret_cast<uintptr_t>(size.key().first)).release();
}

void bind_sizes(py::module_ module) {
  module.doc() = "Sizes that are formulas.";
  py::register_exception<NeedsFixedSize>(module, "NeedsFixedSizeError");
  module.attr("LOWEST_SYMBOL") = kLowestSymbol;
  module.attr("HIGHEST_SYMBOL") = kHighestSymbol;
  module.def(
      "register",
      [](py::object cls, py::object with_handle) {
        size_class = cls.release().ptr(), size_with_handle = with_handle.release().ptr();
      },
      "cls"_a, "with_handle"_a);
  module.def("symbol", &Size::symbol, "number"_a);
  module.def("add", &Size::sum, "left"_a, "right"_a);
  module.def("multiply", &Size::product, "left"_a, "right"_a);
  module.def(
      "floor_divide", [](const Size& size, int64_t divisor) { return Size(symbolic::quotient(size.expr(), divisor)); },
      "size"_a, "positive_divisor"_a);
  module.def("exact_quotient", &tx::exact_quotient, "dividend"_a, "divisor"_a);
  module.def("larger", &larger, "left"_a, "right"_a);
  module.def("smaller", &smaller, "left"_a, "right"_a);
  module.def("text_of", [](const Size& size) { return size.text(); }, "size"_a);
  module.def("value_of", [](const Size& size, const Ints& values) { return size.at(values); }, "size"_a, "values"_a);
  module.def(
      "replace", [](const Size& size, const Sizes& replacements) { return size.with(replacements); }, "size"_a,
      "replacements"_a);
  module.def(
      "terms_of",
      [](const Size& size) {
        const symbolic::Expr expr = size.expr();
        Sizes terms;
        for (const symbolic::Term& term : expr.terms) terms.emplace_back(symbolic::Expr(term));
        terms.push_back(expr.constant);
        return terms;
      },
      "size"_a);
  module.def(
      "atoms_in",
      [](const Size& size) {
        std::pair<std::set<int64_t>, std::set<int64_t>> symbols_and_divisors;
        for_each_atom(size.expr(), [&](const symbolic::AtomPtr& atom) {
          if (atom->kind == symbolic::AtomKind::Size) symbols_and_divisors.first.insert(atom->number);
          if (atom->kind == symbolic::AtomKind::Quotient) symbols_and_divisors.second.insert(atom->number);
        });
        return symbols_and_divisors;
      },
      "size"_a);
  module.def("holds_for_all", &holds_for_all_sizes, "not_negative"_a);
  module.def(
      "solve",
      [](const Size& left, const Size& right) {
        const std::optional<Solution> found = solve(left, right);
        return found ? std::optional(std::pair(found->symbol, found->value)) : std::nullopt;
      },
      "left"_a, "right"_a);

  bind_polynomial(module);
  py::class_<Shapes>(module, "Shapes")
      .def(py::init<std::vector<Sizes>>(), "shapes"_a)
      .def(
          "at",
          [](const Shapes& self, const Ints& values) {
            std::vector<Ints> shapes;
            for (const Sizes& shape : self.shapes) {
              shapes.emplace_back();
              for (const Size& size : shape) shapes.back().push_back(size.at(values));
            }
            return shapes;
          },
          "values"_a);

  py::native_enum<SizeGuards::Test>(module, "Test", "enum.Enum")
      .value("NOT_NEGATIVE", SizeGuards::Test::NotNegative)
      .value("ZERO", SizeGuards::Test::Zero)
      .value("NOT_ZERO", SizeGuards::Test::NotZero)
      .finalize();
  py::class_<SizeGuards>(module, "Guards")
      .def(py::init<Sizes>(), "inputs"_a)
      .def("add", &SizeGuards::add, "test"_a, "size"_a)
      .def("hold", &SizeGuards::hold, "values"_a)
      .def("match", &SizeGuards::match, "numbers"_a);

  py::class_<Skeleton>(module, "Skeleton")
      .def(py::init<const Computation&>(), "computation"_a)
      .def("structure", [](const Skeleton& skeleton) { return py::bytes(skeleton.structure); });
  py::class_<Family>(module, "Family")
      .def(py::init<const Skeleton&>(), "first"_a)
      .def("match", &Family::match, "skeleton"_a)
      .def("with_member", &Family::with, "member"_a, "skeleton"_a);
}

}  // namespace tx::bindings
