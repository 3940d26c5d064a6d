#pragma once

#include <string>

#include "ir/graph.h"
#include "stablehlo/loop_work.h"

namespace tx::stablehlo {

struct ExportOptions {
  bool inline_composites = false;
  std::string precision = "HIGHEST";  // of float32 products, as StableHLO spells it
  std::vector<std::string> names;     // of the parameters
};

// A module whose @main takes the parameters in id order and returns the computation's results. Checks are left out, so
// an index that is out of range is clamped. Throws RuleError for an op that only the host can run.
std::string export_text(const Computation& computation, const ExportOptions& options);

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

struct BackendOptions {
  std::string callback_target, precision;
  bool is_for_cpu, is_exact;
  bool keeps_shardings;  // otherwise each result is whole on every device
  // How some parameters are divided now. They stay so, unless the program has another mesh or calls the host.
  std::string mesh;
  std::vector<std::pair<int64_t, std::string>> parameter_shardings;
};
BackendModules export_for_backend(const Computation& computation, const BackendOptions& options);

}  // namespace tx::stablehlo
