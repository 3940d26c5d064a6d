#include "bindings/bindings.h"
#include "ir/target.h"
#include "layout/ops.h"
#include "runtime/moves.h"
#include "storage/plan_local.h"

namespace tx::bindings {
namespace {

using namespace layout;

// A dtype, a shape and perhaps a layout.
using TypeTriple = std::tuple<int, Ints, std::optional<Layout>>;

Type to_type(const TypeTriple& triple) {
  const auto& [dtype, shape, layout] = triple;
  return {static_cast<DType>(dtype), shape, layout ? shared(*layout) : nullptr};
}

Layout make_layout(Ints grid, Ints tile, int memory, std::vector<std::pair<int64_t, int64_t>> collapse, int pad,
                   Ints faces, Ints permute) {
  const Layout layout{grid,  tile,   static_cast<MemorySpace>(memory), collapse, static_cast<Padding>(pad),
                      faces, permute};
  verify(layout);
  return layout;
}

std::vector<std::tuple<int64_t, int64_t, int64_t, py::tuple>> list_transfers(const Value& value) {
  const Stream stream = planned_stream(value);
  std::vector<std::tuple<int64_t, int64_t, int64_t, py::tuple>> rows;
  for (int64_t group = 0; group < stream.groups(); ++group) {
    py::list positions;
    for (const Ints& core : stream.cores_of(group)) positions.append(py::tuple(py::cast(core)));
    const py::tuple cores(positions);
    stream.for_each_piece(group, [&](const Piece& piece) {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      stream.for_each_transfer(
          piece, [&](const Transfer& move) { rows.emplace_back(move.source, move.destination, move.bytes, cores); });
    });
  }
  return rows;
}

template <bool kIsTiling>
void convert(const TypeTriple& triple, const Ints& strides, uintptr_t from, uintptr_t to, int threads) {
  const Type type = to_type(triple);
  const py::gil_scoped_release released;
  runtime::Team team;
  runtime::prefer_huge_pages(reinterpret_cast<void*>(to), type.bytes());
  (kIsTiling ? runtime::tile : runtime::untile)(Tiling(type, strides), reinterpret_cast<const void*>(from),
                                                reinterpret_cast<void*>(to), team, threads);
}

}  // namespace

void bind_layout(py::module_ module) {
  module.doc() = "Layouts, the ops that change them, and the routines that move data between them.";
  py::register_exception<storage::CapacityError>(module, "CapacityError");
  module.attr("MEMORY_NAMES") = std::vector(std::begin(kMemoryNames), std::end(kMemoryNames));
  module.attr("PADDING_NAMES") = std::vector(std::begin(kPaddingNames), std::end(kPaddingNames));

  py::class_<Layout>(module, "Layout")
      .def(py::init(&make_layout), "grid"_a, "tile"_a, "memory"_a, "collapse"_a, "pad"_a, "faces"_a, "permute"_a)
      .def("fields", [](const Layout& layout) {
        return std::tuple{
            layout.grid,  layout.tile,   static_cast<int>(layout.memory), layout.collapse, static_cast<int>(layout.pad),
            layout.faces, layout.permute};
      });

  py::class_<Geometry>(module, "Geometry")
      .def(py::init<const Layout&, const Ints&>(), "layout"_a, "shape"_a)
      .def_property_readonly("collapsed", [](const Geometry& geometry) { return geometry.collapsed().counts; })
      .def_property_readonly("shard_scalars", [](const Geometry& geometry) { return geometry.shard().counts; })
      .def_property_readonly("shard_tiles", [](const Geometry& geometry) { return geometry.shard_tiles().counts; })
      .def_property_readonly("order", &Geometry::order)
      .def_property_readonly("stored_elements", &Geometry::stored_elements);

  py::class_<Change>(module, "Change")
      .def(py::init([](int op, const TypeTriple& source, const TypeTriple& result) {
             return Change{static_cast<Op>(op), to_type(source), to_type(result)};
           }),
           "op"_a, "source"_a, "result"_a)
      .def_static(
          "of_stream",
          [](const TypeTriple& source, const TypeTriple& storage, std::optional<Layout> view,
             std::optional<int64_t> multicast_axis, std::optional<int64_t> reduced_axis) {
            return stream_of(to_type(source), {to_type(storage), view, multicast_axis, reduced_axis});
          },
          "source"_a, "storage"_a, "view"_a, "multicast_axis"_a, "reduced_axis"_a)
      .def_property_readonly("shape", [](const Change& change) { return change.result.shape; })
      .def_property_readonly("layout", [](const Change& change) { return layout_of(change.result); })
      .def_property_readonly("pieces",
                             [](const Change& change) {
                               return change.streaming ? std::optional(layout_of(change.streaming->pieces))
                                                       : std::nullopt;
                             })
      .def("verify", py::overload_cast<const Change&, int64_t>(&verify), "local_capacity"_a)
      .def(
          "emit",
          [](const Change& change, Builder& builder, const Value& source, int combiner) {
            return emit(builder, source, change, static_cast<Op>(combiner));
          },
          "builder"_a, "source"_a, "combiner"_a);

  module.def("raw", &emit_raw, "builder"_a, "value"_a, "layout"_a);
  module.def("typed_as", &typed_as, "builder"_a, "value"_a, "layout"_a);
  module.def(
      "data",
      [](Builder& builder, const TypeTriple& type, py::handle source) {
        return builder.data(to_type(type), Origin::Tensor, 0, {}, to_payload(source));
      },
      "builder"_a, "type"_a, "source"_a);
  module.def("in_local_memory", &in_local_memory, "values"_a);
  module.def("transfers", &list_transfers, "stream"_a);
  module.def("transfer_totals", [] {
    const auto [count, source, destination, bytes] = runtime::transfer_totals();
    return std::tuple{count, source, destination, bytes};
  });
  module.def("tile", &convert<true>, "type"_a, "strides"_a, "plain"_a, "stored"_a, "threads"_a);
  module.def("untile", &convert<false>, "type"_a, "strides"_a, "stored"_a, "plain"_a, "threads"_a);
}

}  // namespace tx::bindings
