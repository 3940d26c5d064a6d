#include "lower/pipeline.h"

#include "ir/printer.h"
#include "ir/resize.h"
#include "ir/rewriter.h"
#include "ir/verifier.h"
#include "layout/erase_layouts.h"
#include "layout/ops.h"
#include "loop/passes.h"
#include "loop/printer.h"
#include "lower/build_program.h"
#include "storage/guard_storage.h"
#include "storage/plan_storage.h"
#include "support/error.h"
#include "transforms/passes.h"

namespace tx {
namespace {

bool has_op(const Computation& computation, Op op) {
  bool is_found = false;
  for_each_node(computation.body, [&](const NodePtr& node) { is_found |= node->op == op; });
  return is_found;
}

class DenseParameters : public Rewriter {
 public:
  Computation replace(const Computation& computation) {
    Values parameters;
    for (const Value& old : computation.parameters) {
      parameters.push_back(builder_.parameter({old.dtype(), old.shape()}, std::ssize(parameters), {}));
      replacements_[old] = parameters.back();
    }
    return {computation.name, parameters, rewrite_body(computation.body), computation.written};
  }
};

Computation with_dense_parameters(const Computation& computation) { return DenseParameters().replace(computation); }

void require_no_runtime(const Computation& computation) {
  for_each_node(computation.body, [](const NodePtr& node) {
    if (node->op != Op::Aten && node->op != Op::Call) return;
    const bool is_aten = node->op == Op::Aten;
    throw RuleError(str(is_aten ? node->as<attr::Aten>().name : node->as<attr::Effect>().name,
                        place_text(node->location),
                        is_aten ? " needs a kernel of ATen" : " runs in Python or in ATen"));
  });
}

}  // namespace

loop::Program compile_to_kernels(Computation computation, const Target& target, const StageLogger& log,
                                 const loop::AllocationPolicy& policy) {
  const auto step = [&](const char* name, Computation result) {
    verify(result);
    if (log) log(name, print(result));
    computation = std::move(result);
  };

  const int64_t symbols = symbol_count(computation);  // the caller gives them even if the passes drop their uses
  const bool is_standalone = target.is_standalone;
  step("resolve_composites", resolve_composites(computation, "native", is_standalone));
  if (is_standalone) step("erase_layouts", layout::erase_layouts(with_dense_parameters(computation)));
  if (has_op(computation, Op::Aten)) step("expand_convolutions", expand_convolutions(computation, is_standalone));
  if (has_op(computation, Op::Complex)) step("split_complex", split_complex(computation));
  step("simplify", simplify(computation));
  const bool has_loop = has_op(computation, Op::While);
  // Products are laid out by whether their operands change in the loop, which hoisting reveals.
  step("hoist_invariants", hoist_invariants(computation));
  if (has_op(computation, Op::Aten)) step("inline_factorisations", inline_factorisations(computation, is_standalone));
  if (is_standalone) step("write_out_solves", write_out_solves(computation));
  if (has_loop && has_op(computation, Op::Dot)) step("multiply_ahead", multiply_ahead(computation));
  step("expand_products", expand_products(computation, target));
  if (layout::has_layouts(computation)) {
    step("materialise_views", materialise_views(computation, target));
    step("lower_layouts", lower_layouts(computation));
    // Only `raw` is left, which the runtime would carry out.
    if (is_standalone) step("erase_layouts", layout::erase_layouts(computation));
  }
  step("split_reductions", split_reductions(computation));
  // The packing that was just added leaves the loop, and is shared by products with the same operand.
  step("hoist_invariants", hoist_invariants(computation));
  step("simplify", simplify(computation));
  // Late, as it would hide a product that is invariant or shared.
  if (!target.is_exact) step("fuse_multiply_adds", fuse_multiply_adds(computation));
  if (has_loop) {
    // After that, so that a lane, which is a scalar, has the bits of its tensor's element.
    step("move_batch_outside", move_batch_outside(computation, target));
    step("interchange_loops", interchange_loops(computation));
    step("swap_stencil_buffers", swap_stencil_buffers(computation));
    step("hoist_invariants", hoist_invariants(computation));
    step("simplify", simplify(computation));
    if (has_op(computation, Op::Gather) || has_op(computation, Op::Scatter))
      step("narrow_indices", narrow_indices(computation));
  }

  if (is_standalone) require_no_runtime(computation);
  const auto lowered = [&](bool shares_loops) {
    loop::Program program = loop::build_program(computation, target, policy);
    program.symbol_count = symbols;
    if (log) log("build_program", loop::print(program));
    loop::optimise(program, {.shares_loops = shares_loops, .blocks_in_time = !is_standalone}, [&](const char* name) {
      if (log) log(name, loop::print(program));
    });
    return program;
  };
  loop::Program program = lowered(true);
  // Only a shared loop has memory for each thread, and a standalone program has no heap for that.
  if (is_standalone && loop::needs_heap(program)) program = lowered(false);
  if (target.checks_memory) storage::guard_storage(program);
  storage::plan_storage(program, target.local_bytes);
  if (log) log("plan_storage", loop::print(program));
  return program;
}

}  // namespace tx
