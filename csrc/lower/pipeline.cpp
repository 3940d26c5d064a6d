#include "lower/pipeline.h"

#include "ir/printer.h"
#include "ir/resize.h"
#include "ir/verifier.h"
#include "layout/ops.h"
#include "loop/passes.h"
#include "loop/printer.h"
#include "lower/build_program.h"
#include "storage/guard_storage.h"
#include "storage/plan_storage.h"
#include "transforms/passes.h"

namespace tx {
namespace {

bool has_op(const Computation& computation, Op op) {
  bool is_found = false;
  for_each_node(computation.body, [&](const NodePtr& node) { is_found |= node->op == op; });
  return is_found;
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
  step("resolve_composites", resolve_composites(computation, "native"));
  if (has_op(computation, Op::Complex)) step("split_complex", split_complex(computation));
  step("simplify", simplify(computation));
  const bool has_loop = has_op(computation, Op::While);
  // Products are laid out by whether their operands change in the loop, which hoisting reveals.
  step("hoist_invariants", hoist_invariants(computation));
  if (has_op(computation, Op::Aten)) step("inline_factorisations", inline_factorisations(computation));
  if (has_loop && has_op(computation, Op::Dot)) step("multiply_ahead", multiply_ahead(computation));
  step("expand_products", expand_products(computation, target));
  if (layout::has_layouts(computation)) {
    step("materialise_views", materialise_views(computation, target));
    step("lower_layouts", lower_layouts(computation));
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
  }

  loop::Program program = loop::build_program(computation, target, policy);
  program.symbol_count = symbols;
  if (log) log("build_program", loop::print(program));
  loop::optimise(program, [&](const char* name) {
    if (log) log(name, loop::print(program));
  });
  if (target.checks_memory) storage::guard_storage(program);
  storage::plan_storage(program, target.local_bytes);
  if (log) log("plan_storage", loop::print(program));
  return program;
}

}  // namespace tx
