#include <algorithm>
#include <map>
#include <utility>

#include "bindings/bindings.h"

namespace tx::bindings {
namespace {

constexpr size_t kMaxKnownLines = 1 << 16;
constexpr int kLongCode = 1 << 12;  // bytes

struct KnownLine {
  py::object code;                   // keeps its address from being used again
  std::shared_ptr<SourceLine> line;  // null in a library
};

// Both are guarded by the GIL, and never destroyed, as they outlive the interpreter.
auto& library_paths = *new std::vector<std::string>;
auto& known_lines = *new std::map<std::pair<void*, int>, KnownLine>;

// Python searches a function's line table from its start, so that of the latest long function is kept, decoded.
int line_number(PyFrameObject* frame, const py::object& code) {
  static auto& decoded = *new py::object;
  static std::vector<std::pair<int, int>> ends;  // of each range of instructions, with its line
  const int offset = PyFrame_GetLasti(frame);
  if (offset < kLongCode) return PyFrame_GetLineNumber(frame);
  if (!decoded.is(code)) {
    std::vector<std::pair<int, int>> found;
    for (const py::handle range : code.attr("co_lines")()) {
      const auto fields = range.cast<py::tuple>();
      found.emplace_back(fields[1].cast<int>(), fields[2].is_none() ? 0 : fields[2].cast<int>());
    }
    ends = std::move(found);
    decoded = code;
  }
  const auto range = std::ranges::upper_bound(ends, offset, {}, &std::pair<int, int>::first);
  return range == ends.end() ? 0 : range->second;
}

std::shared_ptr<SourceLine> line_of(PyFrameObject* frame) {
  const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const std::pair<void*, int> key{code.ptr(), PyFrame_GetLasti(frame)};
  if (const auto known = known_lines.find(key); known != known_lines.end()) return known->second.line;

  const auto file = code.attr("co_filename").attr("encode")("utf-8", "replace").cast<std::string>();
  const bool is_library =
      std::ranges::any_of(library_paths, [&](const std::string& path) { return file.starts_with(path); });
  const auto line = is_library ? nullptr : std::make_shared<SourceLine>(SourceLine{file, line_number(frame, code)});
  if (known_lines.size() >= kMaxKnownLines) std::exchange(known_lines, {});
  known_lines[key] = {code, line};
  return line;
}

}  // namespace

std::shared_ptr<SourceLine> user_line() {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* current = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (std::shared_ptr<SourceLine> line = line_of(current)) return line;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(current)));
  }
  return std::make_shared<SourceLine>(SourceLine{"<unknown>", 0});
}

void bind_source_lines(py::module_& module) {
  py::class_<SourceLine, std::shared_ptr<SourceLine>>(module, "SourceLine")
      .def_readonly("file", &SourceLine::file)
      .def_readonly("line", &SourceLine::line)
      .def_readonly("variables", &SourceLine::variables)
      .def(
          "about",
          [](const SourceLine& at, const std::string& variables) { return SourceLine{at.file, at.line, variables}; },
          "variables"_a);
  module.def("set_library_paths", [](const std::vector<std::string>& paths) { library_paths = paths; }, "paths"_a);
  module.def("user_line", &user_line);
}

}  // namespace tx::bindings
