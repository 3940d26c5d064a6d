#include "bindings/bindings.h"
#include "ir/builder.h"
#include "ir/composites.h"
#include "ir/structure.h"

namespace tx::bindings {
namespace {

// A dtype crosses as its position in DTYPE_NAMES, and an op as its position in OP_NAMES.
using TypePair = std::pair<int, Shape>;

Type to_type(const TypePair& type) { return {static_cast<DType>(type.first), type.second}; }

Bits to_bits(py::handle number, int dtype) {
  const auto type = static_cast<DType>(dtype);
  return is_float(type) ? bits_of(number.cast<double>(), type) : number.cast<int64_t>();
}

py::object number_in(const Value& leaf) {
  const Bits bits = bits_in(*leaf.node);
  return is_float(leaf.dtype()) ? py::cast(number_of(bits, leaf.dtype())) : py::cast(bits);
}

void bind_builder(py::module_& module) {
  py::class_<Builder>(module, "Builder")
      .def(py::init<>())
      .def_property_readonly("depth", &Builder::depth)
      .def_property_readonly("size", &Builder::size)
      .def(
          "set_line", [](Builder& builder, const std::shared_ptr<SourceLine>& line) { builder.location = line; },
          "line"_a)
      .def(
          "apply",
          [](Builder& builder, int op, Values operands) {
            return builder.emit(static_cast<Op>(op), std::move(operands));
          },
          "op"_a, "operands"_a)
      .def(
          "emit",
          [](Builder& builder, int op, Values operands, Shape shape, Ints dims, Sizes starts, Sizes steps, int dtype,
             int combiner, bool may_drop_nan, bool is_descending) {
            Attributes attributes = default_attributes(static_cast<Op>(op));
            const auto fill = [&](auto& own) {
              if constexpr (requires { own.shape; }) own.shape = std::move(shape);
              if constexpr (requires { own.dims; }) own.dims = std::move(dims);
              if constexpr (requires { own.dim; }) own.dim = dims.at(0);
              if constexpr (requires { own.starts; }) own.starts = std::move(starts);
              if constexpr (requires { own.steps; }) own.steps = std::move(steps);
              if constexpr (requires { own.dtype; }) own.dtype = static_cast<DType>(dtype);
              if constexpr (requires { own.combiner; }) own.combiner = static_cast<Op>(combiner);
              if constexpr (requires { own.may_drop_nan; }) own.may_drop_nan = may_drop_nan;
              if constexpr (requires { own.is_descending; }) own.is_descending = is_descending;
            };
            std::visit(fill, attributes);
            return builder.emit(static_cast<Op>(op), std::move(operands), std::move(attributes));
          },
          "op"_a, "operands"_a, "shape"_a, "dims"_a, "starts"_a, "steps"_a, "dtype"_a, "combiner"_a, "may_drop_nan"_a,
          "is_descending"_a)
      .def(
          "constant",
          [](Builder& builder, py::handle number, int dtype) {
            return builder.constant(to_bits(number, dtype), static_cast<DType>(dtype));
          },
          "number"_a, "dtype"_a)
      // Like a leaf, it can be read from any region.
      .def(
          "size_value",
          [](Builder& builder, const Size& size) { return builder.emit_at(0, Op::Size, {}, attr::Formula{size}); },
          "size"_a)
      .def("size_leaf", &Builder::size_leaf, "size"_a, "is_inlined"_a)
      .def(
          "data",
          [](Builder& builder, const TypePair& type, Origin origin, py::handle number, Sizes strides,
             py::handle source) {
            return builder.data(to_type(type), origin, to_bits(number, type.first), std::move(strides),
                                to_payload(source));
          },
          "type"_a, "origin"_a, "number"_a, "strides"_a, "source"_a)
      .def(
          "check",
          [](Builder& builder, Value holds, Value detail, py::handle handler) {
            builder.effect(Op::Check, {holds, detail}, {}, {}, to_payload(handler));
          },
          "holds"_a, "detail"_a, "handler"_a)
      .def(
          "call",
          [](Builder& builder, std::string name, Values operands, const std::vector<TypePair>& results,
             py::handle handler) {
            std::vector<Type> types;
            for (const TypePair& result : results) types.push_back(to_type(result));
            return results_of(
                builder.effect(Op::Call, std::move(operands), types, {.name = name}, to_payload(handler)));
          },
          "name"_a, "operands"_a, "results"_a, "handler"_a)
      .def(
          "argument",
          [](Builder& builder, const TypePair& type, int depth) { return builder.argument(to_type(type), depth); },
          "type"_a, "depth"_a)
      .def(
          "composite",
          [](Builder& builder, Values operands, std::string name, int64_t version, std::string dictionary,
             std::string symbol, bool has_side_effect, std::string backend, const std::vector<Computation>& bodies) {
            return apply_composite(builder, operands, {name, version, dictionary, symbol, has_side_effect, backend},
                                   bodies);
          },
          "operands"_a, "name"_a, "version"_a, "dictionary"_a, "symbol"_a, "has_side_effect"_a, "backend"_a, "bodies"_a)
      .def(
          "shard",
          [](Builder& builder, Value value, std::string mesh, std::string dimensions) {
            return builder.emit<Op::Shard>({value}, {mesh, dimensions});
          },
          "value"_a, "mesh"_a, "dimensions"_a)
      .def(
          "aten",
          [](Builder& builder, std::string name, Values operands, std::vector<std::string> arguments,
             int64_t result_count, Ints kept, const TypePair& type) {
            return builder.emit<Op::Aten>(std::move(operands), {.shape = type.second,

                                                                .dtype = static_cast<DType>(type.first),

                                                                .name = std::move(name),
                                                                .arguments = std::move(arguments),
                                                                .result_count = result_count,
                                                                .kept = std::move(kept)});
          },
          "name"_a, "operands"_a, "arguments"_a, "result_count"_a, "kept"_a, "type"_a)
      .def(
          "keep_effect", [](Builder& builder, const Effect& effect) { builder.keep_effect(effect.node); }, "effect"_a)
      .def("open_region", &Builder::open_region)
      .def("close_region", &Builder::close_region, "results"_a)
      .def(
          "loop",
          [](Builder& builder, Values initial, Values arguments, Region cond, Region body) {
            return results_of(builder.loop(initial, arguments, cond, body));
          },
          "initial"_a, "arguments"_a, "cond"_a, "body"_a)
      .def(
          "cond",
          [](Builder& builder, Value predicate, Region on_true, Region on_false) {
            return results_of(builder.cond(predicate, on_true, on_false));
          },
          "predicate"_a, "on_true"_a, "on_false"_a)
      .def("take_effects", [](Builder& builder) {
        std::vector<Effect> effects;
        for (NodePtr& node : builder.take_effects()) effects.push_back({std::move(node)});
        return effects;
      });
}

}  // namespace

void bind_ir(py::module_& module) {
  py::list dtypes, ops;
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) dtypes.append(name_of(static_cast<DType>(dtype)));
  for (size_t op = 0; op < std::size(kOps); ++op) ops.append(name_of(static_cast<Op>(op)));
  module.attr("DTYPE_NAMES") = dtypes;
  module.attr("OP_NAMES") = ops;

  py::native_enum<Origin>(module, "Origin", "enum.Enum")
      .value("TENSOR", Origin::Tensor)
      .value("SCALAR_TENSOR", Origin::ScalarTensor)
      .value("LITERAL", Origin::Literal)
      .value("DEVICE_DATA", Origin::DeviceData)
      .value("INLINED", Origin::Inlined)
      .finalize();

  py::class_<Effect>(module, "Effect")
      .def(py::init([](const Value& value) { return Effect{value.node}; }), "dependency"_a)
      .def("has_side_effect", [](const Effect& effect) { return has_side_effect(*effect.node); })
      .def("as_dependency", [](const Effect& effect) { return Value{effect.node}; });

  py::class_<Value>(module, "Value")
      .def_property_readonly("shape", &Value::shape)
      .def_property_readonly("dtype", [](const Value& value) { return static_cast<int>(value.dtype()); })
      .def_property_readonly("depth", [](const Value& value) { return value.node->depth; })
      .def_property_readonly("is_leaf", [](const Value& value) { return value.op() == Op::Data; })
      .def_property_readonly("source", [](const Value& value) { return from_payload(value.node->payload); })
      .def_property_readonly("number", &number_in)
      .def_property_readonly("is_constant", [](const Value& value) { return value.op() == Op::Constant; })
      .def_property_readonly("origin", [](const Value& value) { return value.node->origin; })
      .def_property_readonly("stamp", [](const Value& value) { return std::pair{value.node->stamp, value.index}; })
      .def_property_readonly(
          "line", [](const Value& value) { return value.node->location ? *value.node->location : SourceLine{}; })
      .def_property_readonly("op", [](const Value& value) { return name_of(value.op()); })
      .def_property_readonly("operands", [](const Value& value) { return value.node->operands; })
      .def("attribute_key",
           [](const Value& value) {
             std::string key;
             append_attributes(key, value.node->attributes);
             return py::bytes(key);
           })
      .def_property_readonly("known_size",
                             [](const Value& value) { return is_size(value) ? size_in(value) : std::nullopt; })
      .def("is_same", &Value::operator==, "other"_a)
      .def("leaves", &leaves_behind);

  py::class_<Region>(module, "Region")
      .def(
          "fingerprint",
          [](const Region& region, const Values& arguments) {
            const Fingerprint fingerprint = fingerprint_of(region, arguments);
            std::vector<py::object> sources;
            for (const Payload& source : fingerprint.sources) sources.push_back(from_payload(source));
            return std::pair{py::bytes(fingerprint.bytes), sources};
          },
          "arguments"_a);
  bind_builder(module);
}

}  // namespace tx::bindings
