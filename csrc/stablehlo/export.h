#pragma once

#include <string>

#include "ir/graph.h"
#include "stablehlo/loop_work.h"

namespace tx::stablehlo {

// A module whose @main takes the parameters in id order and returns the computation's results. Checks are left out, so
// an index that is out of range is clamped. Throws RuleError for an op that only the host can run.
std::string export_text(const Computation& computation, bool inline_composites);

// A module for our own XLA back end, in which checks and calls work: see thread_status.
struct BackendModule {
  std::string text;
  bool has_status = false;
  std::vector<int64_t> call_handlers;            // by the index of the custom call
  std::string mesh;                              // Shardy's text for it, or empty
  std::vector<std::string> parameter_shardings;  // likewise
};

struct BackendModules {
  BackendModule usual;
  // One in which counted loops hear Ctrl-C too, and what tells whether they are long enough to need it.
  std::optional<BackendModule> for_long_runs;
  std::vector<CountedWork> counted;
};
BackendModules export_for_backend(const Computation& computation, const std::string& callback_target, bool is_for_cpu,
                                  bool is_exact);

}  // namespace tx::stablehlo
