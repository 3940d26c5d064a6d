#include "bindings/python_host.h"
#include "bindings/tensors.h"
#include "device/step.h"
#include "runtime/committed_run.h"
#include "runtime/invocation.h"

namespace tx::bindings {
namespace {

using device::Step;
using device::Storage;

struct StepBindings {
  std::vector<device::Binding> all;
};

struct RunningStep {
  std::unique_ptr<Step> step;
  runtime::CommittedRun run;
};

std::vector<Effect> as_effects(const std::vector<NodePtr>& nodes) {
  std::vector<Effect> effects;
  for (const NodePtr& node : nodes) effects.push_back({node});
  return effects;
}

void bind_steps(py::module_& module) {
  py::class_<StepBindings>(module, "StepBindings");
  py::class_<RunningStep>(module, "Step")
      .def_static("of_pending_work",
                  []() -> RunningStep* {
                    std::unique_ptr<Step> step = Step::of_pending_work();
                    return step ? new RunningStep{std::move(step)} : nullptr;
                  })
      .def_property_readonly("signature", [](const RunningStep& self) { return py::bytes(self.step->signature()); })
      .def("sources",
           [](const RunningStep& self) {
             py::list sources, shared;
             std::vector<Payload> payloads = self.step->sources();
             for (const Step::Result& result : self.step->results()) {
               if (result.overwrites < 0) continue;
               const bool is_held = Py_REFCNT(static_cast<PyObject*>(payloads[result.overwrites].get())) > 1;
               if (result.is_shared || is_held) shared.append(result.overwrites);
             }
             for (const Payload& payload : payloads) sources.append(from_payload(payload));
             return py::make_tuple(sources, shared);
           })
      .def("record",
           [](RunningStep& self) {
             const Step::Graph graph = self.step->record();
             py::list results;
             for (size_t k = 0; k < graph.results.size(); ++k) {
               const Step::Result& result = self.step->results()[k];
               results.append(py::make_tuple(graph.results[k], result.storage->strides, result.overwrites));
             }
             return py::make_tuple(results, graph.sources, as_effects(graph.effects));
           })
      .def(
          "bind", [](RunningStep& self, const Values& parameters) { return StepBindings{self.step->bind(parameters)}; },
          "parameters"_a)
      .def(
          "start",
          [](RunningStep& self, const runtime::Invocation& invocation, const StepBindings& bindings,
             const Ints& symbols, const std::vector<uintptr_t>& addresses, const py::list& results, bool may_go_on) {
            if (!self.step->is_current()) return false;
            std::vector<Payload> payloads;
            for (const py::handle result : results) payloads.push_back(to_payload(result));
            const auto work = [=, pointers = self.step->begin(bindings.all, addresses, payloads)](runtime::Host& host) {
              invocation.run(pointers, symbols, host);
            };
            bool is_committed = false;
            try {
              const ReleasedGil released;
              is_committed = self.run.start(work, may_go_on);
            } catch (const std::system_error&) {  // no thread could be started
            }
            if (!is_committed) self.step->undo();
            return is_committed;
          },
          "invocation"_a, "bindings"_a, "symbols"_a, "addresses"_a, "results"_a, "may_go_on"_a)
      .def("finish", [](RunningStep& self) {
        const ReleasedGil released;
        self.run.finish();
      });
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

// Both are set once, and never freed.
newfunc plain_new = nullptr;
PyObject* make_instead = nullptr;

PyObject* intercepted_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  PyObject* const made = PyObject_Call(make_instead, args, keywords);
  if (made != Py_None) return made;
  Py_DECREF(made);
  return plain_new(type, args, keywords);
}

PyMethodDef kAnswerDespiteError = {"answer_despite_error", answer_despite_error, METH_NOARGS, nullptr};

}  // namespace

void bind_device(py::module_& module) {
  py::class_<Storage, std::shared_ptr<Storage>> storages(module, "Storage");
  const std::pair<const char*, Payload Storage::*> payloads[] = {
      {"failure", &Storage::failure}, {"sharding", &Storage::sharding}, {"layout", &Storage::layout},
      {"alias", &Storage::alias},     {"memory", &Storage::memory},     {"outdated", &Storage::outdated}};
  for (const auto& [name, member] : payloads) {
    storages.def_property(
        name, [member](const Storage& storage) { return from_payload(storage.*member); },
        [member](Storage& storage, py::handle object) { storage.*member = to_payload(object); });
  }
  storages.def(py::init(&Storage::create), "value"_a, "strides"_a)
      .def_static("find", &Storage::find, "address"_a)
      .def_static("pending", &Storage::pending)
      .def_property(
          "value", [](Storage& storage) { return storage.value(); }, &Storage::set_value)
      .def_property_readonly("is_computed", &Storage::is_computed)
      .def_property_readonly("type",
                             [](const Storage& storage) {
                               return std::pair{static_cast<int>(storage.type().dtype), storage.type().shape};
                             })
      .def_readwrite("strides", &Storage::strides)
      .def_property_readonly("address", &Storage::address)
      .def("tensor", [](const device::StoragePtr& storage) { return to_python(device::tensor_over(storage)); });
  bind_steps(module);
  bind_device_kernels(module);

  // A type that is written in C has no other hook. `make` returns None to leave a call to the type.
  module.def(
      "intercept_new",
      [](const py::type& type, py::object make) {
        plain_new = std::exchange(reinterpret_cast<PyTypeObject*>(type.ptr())->tp_new, intercepted_new);
        make_instead = make.release().ptr();
      },
      "type"_a, "make"_a);
  module.def("flush_tape", &device::flush_tape);
  module.def("take_fallible", [] {
    py::list all;
    for (const device::Fallible& fallible : device::take_fallible()) {
      py::list writes;
      for (const auto& [storage, before, after] : fallible.writes)
        writes.append(py::make_tuple(storage, before, after));
      all.append(py::make_tuple(as_effects(fallible.effects), fallible.products, writes));
    }
    return all;
  });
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
      "answer_despite_error",
      [](py::handle answer, const py::list& errors) {
        return c_function(kAnswerDespiteError, py::make_tuple(answer, errors));
      },
      "answer"_a, "errors"_a);
}

}  // namespace tx::bindings
