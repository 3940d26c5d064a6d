#include "bindings/bindings.h"
#include "nest/build_nest.h"
#include "nest/frame.h"
#include "nest/lower.h"
#include "nest/maximum.h"
#include "nest/printer.h"
#include "nest/search.h"

namespace tx::bindings {
namespace {

using namespace nest;

// pybind11 holds no pointers to const.
struct TensorHandle {
  TensorPtr tensor;
};
struct FormulaHandle {
  FormulaPtr formula;
};

using Tensors = std::vector<TensorHandle>;
using LevelPair = std::pair<std::optional<TensorHandle>, Expr>;
using LoopTriples = std::vector<std::tuple<Expr, Expr, Expr>>;

TensorPtr unwrap(const std::optional<TensorHandle>& handle) { return handle ? handle->tensor : nullptr; }

std::vector<TensorPtr> unwrap(const Tensors& handles) {
  std::vector<TensorPtr> tensors;
  for (const TensorHandle& handle : handles) tensors.push_back(handle.tensor);
  return tensors;
}

Level unwrap(const LevelPair& level) { return {unwrap(level.first), level.second}; }

Loops unwrap(const LoopTriples& triples) {
  Loops loops;
  for (const auto& [variable, begin, end] : triples) loops.push_back({variable, begin, end});
  return loops;
}

void bind_integers(py::module_& module) {
  py::class_<Expr>(module, "Expr")
      .def(py::init([](int64_t value) { return Expr(checked_sum(value, 0)); }), "value"_a)
      .def("__add__", [](const Expr& left, const Expr& right) { return left + right; })
      .def("__sub__", [](const Expr& left, const Expr& right) { return left - right; })
      .def("__mul__", [](const Expr& left, const Expr& right) { return left * right; })
      .def("__floordiv__", &quotient)
      .def("__mod__", &symbolic::remainder)
      .def(
          "__eq__", [](const Expr& left, const Expr& right) { return left == right; }, py::is_operator())
      .def("__hash__", [](const Expr& expr) { return py::hash(py::str(text_of(expr))); })
      .def("__str__", [](const Expr& expr) { return text_of(expr); })
      .def_property_readonly(
          "value", [](const Expr& expr) { return expr.is_constant() ? std::optional(expr.constant) : std::nullopt; })
      .def_property_readonly(
          "is_fixed_for_a_run",
          [](const Expr& expr) { return !has(expr, AtomKind::Variable) && !has(expr, AtomKind::Element); })
      .def("substitute", py::overload_cast<const Expr&, const Bindings&>(&substitute), "bindings"_a)
      .def("slope", &slope_of, "variable"_a)
      .def(
          "simplify", [](const Expr& expr, const LoopTriples& loops) { return simplify(expr, inside(unwrap(loops))); },
          "loops"_a)
      .def(
          "maximum_over",
          [](const Expr& expr, const LoopTriples& loops) {
            const Maximum maximum = maximum_over(expr, unwrap(loops), {});
            return std::pair(maximum.value, maximum.is_exact);
          },
          "loops"_a);
  module.def("size", [](std::string name) { return size_named(std::move(name)); }, "name"_a);
  module.def("variable", &new_variable, "name"_a);
  module.def("max_of", &max_of, "options"_a);
  module.def("min_of", &min_of, "options"_a);
  module.def("select", &symbolic::select, "test"_a, "if_not_negative"_a, "otherwise"_a);
}

void bind_formulas(py::module_& module) {
  py::class_<TensorHandle>(module, "Tensor")
      .def(py::init([](std::string name, int dtype, std::vector<std::optional<Expr>> shape) {
             return TensorHandle{new_tensor(std::move(name), static_cast<DType>(dtype), std::move(shape))};
           }),
           "name"_a, "dtype"_a, "shape"_a)
      .def("__str__", [](const TensorHandle& self) { return self.tensor->name + ": " + type_text(*self.tensor); })
      .def(
          "element",
          [](const TensorHandle& self, Exprs indices) { return element_of(self.tensor, std::move(indices)); },
          "indices"_a)
      .def(
          "load",
          [](const TensorHandle& self, Exprs indices) {
            return FormulaHandle{finish(
                {.kind = FormulaKind::Load, .dtype = self.tensor->dtype, .tensor = self.tensor, .indices = indices})};
          },
          "indices"_a);

  py::class_<FormulaHandle>(module, "Formula")
      .def_property_readonly("free_variables", [](const FormulaHandle& self) { return self.formula->free_variables; })
      .def_static(
          "constant",
          [](py::handle number, int dtype) {
            const auto type = static_cast<DType>(dtype);
            const Bits bits = is_float(type) ? bits_of(number.cast<double>(), type) : number.cast<int64_t>();
            return FormulaHandle{finish({FormulaKind::Constant, type, bits})};
          },
          "number"_a, "dtype"_a)
      .def_static(
          "index",
          [](const Expr& index) {
            return FormulaHandle{finish({.kind = FormulaKind::Index, .dtype = DType::Int64, .indices = {index}})};
          },
          "index"_a)
      .def_static(
          "apply",
          [](int op, const std::vector<FormulaHandle>& operands, int dtype) {
            Formula formula{.kind = FormulaKind::Apply, .dtype = static_cast<DType>(dtype), .op = static_cast<Op>(op)};
            for (const FormulaHandle& operand : operands) formula.operands.push_back(operand.formula);
            return FormulaHandle{finish(std::move(formula))};
          },
          "op"_a, "operands"_a, "dtype"_a)
      .def(
          "reduce",
          [](const FormulaHandle& self, int combiner, const Expr& variable, const Expr& begin, const Expr& end) {
            return FormulaHandle{finish({.kind = FormulaKind::Reduce,
                                         .dtype = self.formula->dtype,
                                         .op = static_cast<Op>(combiner),
                                         .operands = {self.formula},
                                         .loop = {variable, begin, end}})};
          },
          "combiner"_a, "variable"_a, "begin"_a, "end"_a);
}

void bind_schedule(py::module_& module) {
  py::native_enum<Memory>(module, "Memory", "enum.Enum")
      .value("dram", Memory::Ordinary)
      .value("l1", Memory::Local)
      .finalize();

  py::class_<Schedule>(module, "Schedule")
      .def(py::init([](Exprs sizes, const Tensors& inputs, const Tensors& outputs) {
             return Schedule{std::move(sizes), unwrap(inputs), unwrap(outputs)};
           }),
           "sizes"_a, "inputs"_a, "outputs"_a)
      .def(
          "add_stage",
          [](Schedule& self, const TensorHandle& tensor, Exprs axes, const FormulaHandle& value) {
            self.stages.push_back({tensor.tensor, std::move(axes), value.formula});
          },
          "tensor"_a, "axes"_a, "value"_a)
      .def(
          "place",
          [](Schedule& self, const TensorHandle& tensor, const LevelPair& level, Memory memory,
             const std::optional<TensorHandle>& copy) {
            self.placements.push_back({tensor.tensor, unwrap(level), memory, unwrap(copy)});
          },
          "tensor"_a, "level"_a, "memory"_a, "copy"_a)
      .def(
          "split",
          [](Schedule& self, const LevelPair& axis, const Expr& outer, int64_t length) {
            self.splits.push_back({unwrap(axis), outer, length});
          },
          "axis"_a, "outer"_a, "length"_a)
      .def(
          "parallel", [](Schedule& self, const LevelPair& level) { self.parallel.push_back(unwrap(level)); }, "level"_a)
      .def("build", &build_nest);

  py::class_<BuiltNest>(module, "BuiltNest")
      .def_readonly("nest", &BuiltNest::nest)
      .def("check_reads", &check_reads, "sizes"_a);

  py::class_<Statement>(module, "Statement")
      .def_property_readonly("is_allocation",
                             [](const Statement& self) { return std::holds_alternative<Allocate>(self); })
      .def_property(
          "body", [](const Statement& self) { return std::get<For>(self).body; },
          [](Statement& self, Block body) { std::get<For>(self).body = std::move(body); });

  py::class_<VerifiedNest>(module, "VerifiedNest")
      .def("__str__", [](const VerifiedNest& self) { return print(*self); })
      .def_property_readonly("body", [](const VerifiedNest& self) { return self->body; })
      .def(
          "with_body",
          [](const VerifiedNest& self, Block body) {
            return VerifiedNest({self->sizes, self->inputs, self->outputs, std::move(body)});
          },
          "body"_a)
      .def(
          "check_magnitudes", [](const VerifiedNest& self, const Bindings& sizes) { check_magnitudes(*self, sizes); },
          "sizes"_a)
      .def("place", &nest::place_allocations, "policy"_a);
}

void bind_plans(py::module_& module) {
  using loop::LoopAllocations;
  py::native_enum<LoopAllocations>(module, "LoopAllocations", "enum.Enum")
      .value("relax", LoopAllocations::Relax)
      .value("keep", LoopAllocations::Keep)
      .value("error", LoopAllocations::Error)
      .finalize();

  py::class_<PlacedBuffer>(module, "PlacedBuffer")
      .def_property_readonly("name", [](const PlacedBuffer& self) { return self.tensor->name; })
      .def_property_readonly("dtype", [](const PlacedBuffer& self) { return static_cast<int>(self.tensor->dtype); })
      .def_readonly("memory", &PlacedBuffer::memory)
      .def_readonly("elements", &PlacedBuffer::elements)
      .def_readonly("scope", &PlacedBuffer::scope)
      .def_readonly("is_per_thread", &PlacedBuffer::is_per_thread)
      .def_readonly("is_on_heap", &PlacedBuffer::is_on_heap);

  py::class_<nest::BufferLayout>(module, "BufferLayout")
      .def_readonly("elements", &nest::BufferLayout::elements)
      .def_readonly("offset", &nest::BufferLayout::offset);

  py::class_<nest::NestLayout>(module, "Layout")
      .def_readonly("buffers", &nest::NestLayout::buffers)
      .def_readonly("ordinary_bytes", &nest::NestLayout::ordinary_bytes)
      .def_readonly("local_bytes", &nest::NestLayout::local_bytes)
      .def_readonly("arena_bytes", &nest::NestLayout::arena_bytes);

  py::class_<LoweredNest>(module, "LoweredNest")
      .def_readonly("program", &LoweredNest::program)
      .def_readonly("failures", &LoweredNest::failures);

  py::class_<PlacedNest>(module, "PlacedNest")
      .def_readonly("nest", &PlacedNest::nest)
      .def_readonly("buffers", &PlacedNest::buffers)
      .def_readonly("warnings", &PlacedNest::warnings)
      .def(
          "lay_out",
          [](const PlacedNest& self, const Bindings& sizes, int64_t threads, int64_t ordinary_bytes,
             int64_t local_bytes) { return nest::lay_out(self, sizes, {threads, ordinary_bytes, local_bytes}); },
          "sizes"_a, "threads"_a, "ordinary_bytes"_a, "local_bytes"_a)
      .def(
          "frame",
          [](const PlacedNest& self, const Bindings& sizes, const nest::NestLayout& layout, int64_t threads) {
            return Frame(self).fill(sizes, layout, threads);
          },
          "sizes"_a, "layout"_a, "threads"_a)
      .def("lower", &lower, "target"_a);
}

}  // namespace

void bind_nest(py::module_ module) {
  module.doc() = "Loop nests that are written by hand.";
  bind_integers(module);
  bind_formulas(module);
  bind_plans(module);
  bind_schedule(module);
}

}  // namespace tx::bindings
