#include "nest/verifier.h"

namespace tx::nest {
namespace {

// Copied for each block, so what a block defines ends with it.
class Scope {
 public:
  explicit Scope(const Nest& nest)
      : integers_(nest.sizes.begin(), nest.sizes.end()), inputs_(nest.inputs.begin(), nest.inputs.end()) {
    writable_.insert(nest.outputs.begin(), nest.outputs.end());
    for (const auto* tensors : {&nest.inputs, &nest.outputs}) {
      for (const TensorPtr& tensor : *tensors) {
        for (const std::optional<Expr>& extent : tensor->shape) {
          TX_ASSERT(extent, tensor->name, " has no end");
          use({*extent}, "the shape of " + tensor->name);
        }
      }
    }
  }

  void verify(const Block& block) {
    for (const Statement& statement : block) {
      std::visit([&](const auto& part) { verify(part); }, static_cast<const Statement::variant&>(statement));
    }
  }

 private:
  void use(const Exprs& exprs, const std::string& user) const {
    for (const Expr& expr : exprs) {
      for_each_atom(expr, [&](const AtomPtr& atom) {
        const bool is_in_scope = atom->kind == AtomKind::Element
                                     ? inputs_.contains(tensor_of(*atom))
                                     : !atom->operands.empty() || integers_.contains(Expr(atom));
        TX_ASSERT(is_in_scope, user, " uses ", atom->name, " outside its scope");
      });
    }
  }

  void access(const TensorPtr& tensor, const Exprs& indices, bool may_be_input) const {
    TX_ASSERT(writable_.contains(tensor) || (may_be_input && inputs_.contains(tensor)), tensor->name,
              " is used outside its scope");
    TX_ASSERT(indices.size() == tensor->shape.size(), tensor->name, " has the wrong number of indices");
    use(indices, "an index of " + tensor->name);
  }

  void use(const FormulaPtr& formula) const {
    for_each_part(formula, [&](const FormulaPtr& part) {
      TX_ASSERT(part->kind != FormulaKind::Reduce, "a reduction has no loop");
      TX_ASSERT(part->kind != FormulaKind::Total || totals_.contains(part), part->name, " is used outside its scope");
      if (part->kind == FormulaKind::Load) access(part->tensor, part->indices, true);
      if (part->kind == FormulaKind::Index) use(part->indices, "a formula");
    });
  }

  void verify(const For& loop) {
    const std::string& name = atom_of(loop.loop.variable).name;
    use({loop.loop.begin, loop.loop.end}, "the range of " + name);
    Scope body = *this;
    TX_ASSERT(body.integers_.insert(loop.loop.variable).second, name, " is defined twice");
    if (loop.is_parallel) body.allocated_.clear();
    body.verify(loop.body);
    if (!loop.reduction) return;
    body.use(loop.reduction->term);
    totals_.insert(loop.reduction->total);
  }

  void verify(const Allocate& allocate) {
    use(allocate.extents, "the allocation of " + allocate.tensor->name);
    TX_ASSERT(!(allocate.is_on_heap && allocate.memory == Memory::Local), allocate.tensor->name, " is on a local heap");
    allocated_.insert(allocate.tensor);
  }

  void verify(const Window& window) {
    TX_ASSERT(allocated_.contains(window.tensor), window.tensor->name, " has no memory that is its thread's own");
    for (const Exprs* exprs : {&window.origin, &window.extents}) use(*exprs, "the window of " + window.tensor->name);
    writable_.insert(window.tensor);
  }

  void verify(const Store& store) {
    access(store.tensor, store.indices, false);
    use(store.value);
  }

  void verify(const Check& check) { use({check.index}, "a check"); }

  std::set<Expr> integers_;
  std::set<TensorPtr> inputs_, writable_;
  std::set<TensorPtr> allocated_;  // by this thread
  std::set<FormulaPtr> totals_;
};

}  // namespace

VerifiedNest::VerifiedNest(Nest nest) : nest_(std::move(nest)) { Scope(nest_).verify(nest_.body); }

}  // namespace tx::nest
