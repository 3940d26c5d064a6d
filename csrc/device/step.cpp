#include "device/step.h"

#include <utility>

#include "ir/aten_arguments.h"
#include "ir/rewriter.h"
#include "ir/structure.h"
#include "support/error.h"

namespace tx::device {
namespace {

bool lies_like(const Storage& storage, const Value& leaf) {
  return storage.type() == leaf.type() && std::ranges::equal(storage.strides, Ints(leaf.as<attr::Data>().strides));
}

// A factorisation may not converge. A convolution can only run out of memory, as anything can.
bool can_fail(const Node& node) { return node.has_effects || (node.op == Op::Aten && !is_convolution(node)); }

// Puts first what can fail, and what that needs. Most checks need only indices, so little comes before the commit.
class EarlyCommitter : public Rewriter {
 public:
  void reorder(Step::Graph& graph) {
    Region all = collect_region(graph.results, graph.effects, 0);
    std::vector<NodePtr> fallible;
    for (const NodePtr& node : all.nodes) {
      if (node->op == Op::Data) replacements_[{node}] = {node};
      if (is_or_holds(*node, can_fail)) fallible.push_back(node);
    }
    const Region first = collect_region({}, fallible, 0);
    rewrite_nodes(first);
    builder_.effect(Op::Call, {}, {}, {.name = kCommit}, nullptr);
    const std::unordered_set<NodePtr> done(first.nodes.begin(), first.nodes.end());
    std::erase_if(all.nodes, [&](const NodePtr& node) { return done.contains(node); });
    rewrite_nodes(all);
    graph.results = replacements(graph.results);
    graph.effects = builder_.take_effects();
  }
};

}  // namespace

std::unique_ptr<Step> Step::of_pending_work() {
  const Tape& recorded = tape();
  if (recorded.entries.empty() || recorded.needs_host) return nullptr;
  auto step = std::make_unique<Step>();
  for (const StoragePtr& storage : Storage::pending()) {
    if (storage->slot() == kNoSlot || !storage->is_plain()) return nullptr;
    step->results_.push_back({storage, storage->slot()});
  }
  if (step->results_.empty()) return nullptr;
  std::ranges::sort(step->results_, {}, &Result::slot);

  std::vector<int> source_at(recorded.slots.size(), -1);
  for (int slot = 0; slot < std::ssize(recorded.slots); ++slot) {
    const NodePtr& input = recorded.slots[slot].input.node;
    if (!input || !input->payload) continue;
    source_at[slot] = static_cast<int>(step->source_slots_.size());
    step->source_slots_.push_back(slot);
  }
  step->signature_ = recorded.signature;
  append_number(step->signature_, 0);
  for (Result& result : step->results_) {
    append_number(step->signature_, result.slot);
    const Tape::Slot& slot = recorded.slots[result.slot];
    if (slot.replaces == kNoSlot) continue;
    const Value& old = recorded.slots[slot.replaces].input;
    if (old.shape().empty() || !lies_like(*result.storage, old)) continue;
    result.overwrites = std::exchange(source_at[slot.replaces], -1);
    result.is_shared = old.node.use_count() > 1;
  }
  return step;
}

void Step::require_current() const {
  if (!is_current()) throw std::runtime_error("another thread has recorded since the step was closed");
}

std::vector<Payload> Step::sources() const {
  require_current();
  std::vector<Payload> payloads;
  for (const int slot : source_slots_) payloads.push_back(tape().slots[slot].input.node->payload);
  return payloads;
}

Step::Graph Step::record() {
  require_current();
  const Tape& recorded = tape();
  Graph graph;
  Values values = recorded.input_values();
  for (int slot = 0; slot < std::ssize(values); ++slot) {
    if (values[slot].node) bindings_[values[slot]] = {Binding::Kind::Slot, slot, values[slot].dtype()};
  }
  for (const int slot : source_slots_) {
    bindings_[values[slot]] = {Binding::Kind::Memory, std::ssize(graph.sources)};
    graph.sources.push_back(values[slot]);
  }
  std::vector<int> wanted;
  for (const Result& result : results_) wanted.push_back(result.slot);
  recorded.replay(wanted, values, [&](const Tape::Entry& entry, Instance& instance) {
    graph.effects.insert(graph.effects.end(), instance.effects.begin(), instance.effects.end());
    for (const auto& [leaf, number] : instance.leaves) {
      bindings_[leaf] = number < 0 ? Binding{Binding::Kind::Fixed, leaf.as<attr::Data>().bits, leaf.dtype()}
                                   : Binding{Binding::Kind::Number, entry.first_number + number, leaf.dtype()};
    }
  });
  for (const int slot : wanted) graph.results.push_back(values[slot]);
  EarlyCommitter().reorder(graph);
  return graph;
}

std::vector<Binding> Step::bind(const Values& parameters) {
  std::vector<Binding> bindings;
  for (const Value& leaf : parameters) bindings.push_back(bindings_.at(leaf));
  bindings_.clear();
  return bindings;
}

std::vector<uintptr_t> Step::begin(const std::vector<Binding>& bindings, const std::vector<uintptr_t>& addresses,
                                   const std::vector<Payload>& payloads) {
  TX_ASSERT(is_current() && payloads.size() == results_.size(), "a step begins after its tape has changed");
  tape_ = take_tape();
  std::vector<uintptr_t> pointers;
  scalars_.reserve(bindings.size());
  for (const auto& [kind, position, dtype] : bindings) {
    if (kind == Binding::Kind::Memory) {
      pointers.push_back(addresses[position]);
      continue;
    }
    const Bits bits = kind == Binding::Kind::Slot     ? tape_.slots[position].input.as<attr::Data>().bits
                      : kind == Binding::Kind::Number ? bits_of(tape_.numbers[position], dtype)
                                                      : position;
    pointers.push_back(reinterpret_cast<uintptr_t>(&scalars_.emplace_back(stored_form(bits, dtype))));
  }
  pointers.insert(pointers.end(), addresses.begin() + std::ssize(source_slots_), addresses.end());

  Builder builder;
  builder.location = tape_.entries.back().line;
  for (size_t k = 0; k < results_.size(); ++k) {
    Storage& storage = *results_[k].storage;
    storage.set_value(
        leaves_.emplace_back(builder.data(storage.type(), Origin::Tensor, 0, storage.strides, payloads[k])));
  }
  return pointers;
}

void Step::undo() {
  std::vector<std::pair<StoragePtr, int>> storages;
  for (size_t k = 0; k < results_.size(); ++k) {
    const StoragePtr& storage = results_[k].storage;
    // Another thread may have written to it meanwhile.
    if (storage->is_computed() && storage->value() == leaves_[k]) storages.emplace_back(storage, results_[k].slot);
  }
  flush(tape_, storages);
}

}  // namespace tx::device
