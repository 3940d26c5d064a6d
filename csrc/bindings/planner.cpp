#include "bindings/bindings.h"
#include "packing/validator.h"
#include "storage/plan_storage.h"

namespace tx::bindings {
namespace {

using namespace packing;
using namespace storage;

Request make_request(int64_t lower, int64_t upper, int64_t size, int64_t alignment, std::optional<int64_t> pin,
                     std::optional<int64_t> hint, const std::vector<std::array<int64_t, 4>>& gaps) {
  Request request{lower, upper, size, alignment, pin, hint};
  for (const auto& [from, until, bottom, top] : gaps) request.gaps.push_back({from, until, bottom, top});
  return request;
}

Packing pack_interruptibly(const std::vector<Request>& requests, std::optional<int64_t> capacity,
                           std::optional<int64_t> steps, std::optional<double> seconds, py::handle progress) {
  const auto poll = [&](std::optional<int64_t> height, int64_t lower_bound) {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (!progress.is_none()) progress(height, lower_bound);
  };
  const py::gil_scoped_release released;
  return pack(requests, {capacity, steps, seconds, poll});
}

}  // namespace

void bind_planner(py::module_ module) {
  module.doc() = "Offsets for buffers with known lifetimes.";

  py::native_enum<Status>(module, "Status", "enum.Enum")
      .value("optimal", Status::Optimal)
      .value("fits", Status::Fits)
      .value("infeasible", Status::Infeasible)
      .value("timeout", Status::Timeout)
      .finalize();

  py::class_<Request>(module, "Request")
      .def(py::init(&make_request), "lower"_a, "upper"_a, "size"_a, "alignment"_a, "pin"_a, "hint"_a, "gaps"_a);

  py::class_<Packing>(module, "Packing")
      .def_readonly("offsets", &Packing::offsets)
      .def_readonly("height", &Packing::height)
      .def_readonly("lower_bound", &Packing::lower_bound)
      .def_readonly("status", &Packing::status);

  module.def("pack", &pack_interruptibly, "requests"_a, "capacity"_a, "steps"_a, "seconds"_a, "progress"_a.none(true));
  module.def("find_collision", &find_collision, "requests"_a, "offsets"_a);
  module.def(
      "temporaries",
      [](const loop::Program& program) {
        const auto [ids, requests] = find_temporaries(program);
        std::vector<std::array<int64_t, 6>> rows;
        for (size_t k = 0; k < ids.size(); ++k) {
          const Request& request = requests[k];
          // As the size does, it counts the guard zones.
          const int64_t offset = program.buffers[ids[k]].offset - program.guard_bytes;
          rows.push_back({ids[k], request.lower, request.upper, request.size, request.alignment, offset});
        }
        return rows;
      },
      "program"_a);
}

}  // namespace tx::bindings
