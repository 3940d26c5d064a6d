#include "device/tape.h"

#include <cmath>
#include <utility>

#include "ir/structure.h"

namespace tx::device {
namespace {

// Several training steps of a large model, and about a second of compiling.
constexpr int64_t kMaxPendingNodes = 50000;

// Never destroyed, as they hold Python's objects.
Tape& current_tape = *new Tape;
std::vector<Fallible>& flushed = *new std::vector<Fallible>;
uint64_t version = 0;
int64_t nodes_after_sync = 0;

// The policy may make 0, 1 and -1 constants.
void append_if_special(std::string& signature, double number) {
  const bool is_special = number == 0 || std::abs(number) == 1;
  append_number(signature, is_special ? 1 + 2 * (number != 0) + std::signbit(number) : 0);
}

}  // namespace

int Tape::slot_of(const Value& input) {
  const Node& node = *input.node;
  const int next = static_cast<int>(slots.size());
  if (node.op != Op::Data) {
    needs_host = true;
    slots.push_back({input, next});
    return next;
  }
  if (const auto [known, is_new] = leaf_slots_.emplace(&node, next); !is_new) return known->second;
  slots.push_back({input, next});
  const auto& leaf = node.as<attr::Data>();
  append_number(signature, 0);
  append_number(signature, 2 * static_cast<int>(node.origin) + bool(node.payload));
  append_number(signature, std::ssize(leaf.strides));
  for (const Size& stride : leaf.strides) append_size(signature, stride);
  if (node.origin == Origin::Inlined) append_number(signature, leaf.bits);
  if (node.origin == Origin::Literal) append_if_special(signature, number_of(leaf.bits, input.dtype()));
  return next;
}

// A number, or a copy of one, can be read without a sync, and is a parameter of its own.
std::optional<Value> Tape::as_number(const Entry& entry, const Node& product) const {
  if (!product.type().shape.empty() || is_opaque(product.type().dtype)) return std::nullopt;
  const Expansion& expansion = *entry.expansion;
  Builder builder;
  builder.location = entry.line;
  if (product.op == Op::Data) {
    const Bits bits = expansion.bits_of_leaf(product, numbers.data() + entry.first_number);
    return builder.data(product.type(), product.origin, bits, {}, nullptr);
  }
  const auto copied =
      product.op == Op::Reshape ? std::ranges::find(expansion.inputs, product.operands[0]) : expansion.inputs.end();
  if (copied == expansion.inputs.end()) return std::nullopt;
  const Node* const source =
      slots[operands[entry.first_operand + (copied - expansion.inputs.begin())]].input.node.get();
  if (!source || source->op != Op::Data || source->payload) return std::nullopt;
  return builder.data(product.type(), source->origin, source->as<attr::Data>().bits, {}, nullptr);
}

std::vector<StoragePtr> Tape::append(const std::shared_ptr<const Expansion>& expansion,
                                     std::span<const StoragePtr> storages, const Values& leaves,
                                     const std::vector<double>& given, Location line) {
  std::vector<StoragePtr> results;
  for (const Expansion::Product& product : expansion->products)
    results.push_back(product.input < 0 ? Storage::create(product.value, product.strides) : storages[product.input]);

  ++version;
  Entry entry{expansion, std::move(line), static_cast<int>(operands.size()), static_cast<int>(numbers.size())};
  append_number(signature, static_cast<int64_t>(expansion->id));
  auto leaf = leaves.begin();
  for (size_t k = 0; k < expansion->inputs.size(); ++k) {
    Storage* const storage = k < storages.size() ? storages[k].get() : nullptr;
    const int slot = !storage                     ? slot_of(*leaf++)
                     : storage->slot() == kNoSlot ? slot_of(storage->value())
                                                  : storage->slot();
    operands.push_back(slot);
    append_number(signature, slot + 1);
  }
  numbers.insert(numbers.end(), given.begin(), given.end());
  for (const auto& [node, number] : expansion->numbers)
    append_if_special(signature, number_of(expansion->bits_of_leaf(*node, given.data()), node->type().dtype));

  entry.first_product = static_cast<int>(slots.size());
  for (size_t k = 0; k < results.size(); ++k) {
    const Expansion::Product& product = expansion->products[k];
    Slot slot;
    if (product.input >= 0) {
      slot.replaces = slots[operands[entry.first_operand + product.input]].replaces;
      results[k]->strides = product.strides;
    }
    if (expansion->has_effects) entry.written.emplace_back(product.input >= 0 ? results[k] : nullptr);
    results[k]->set_slot(static_cast<int>(slots.size()), product.value);
    slots.push_back(slot);
    if (!expansion->has_effects) {
      if (const std::optional<Value> leaf = as_number(entry, *product.value.node)) results[k]->set_value(*leaf);
    }
  }
  node_count += std::ssize(expansion->body.nodes);
  needs_host |= expansion->needs_host;
  entries.push_back(std::move(entry));
  return results;
}

Values Tape::input_values() const {
  Values values;
  for (const Slot& slot : slots) values.push_back(slot.input);
  return values;
}

void Tape::replay(const std::vector<int>& wanted, Values& values,
                  const std::function<void(const Entry&, Instance&)>& visit) const {
  const auto operands_of = [&](const Entry& entry) {
    return std::span(operands).subspan(entry.first_operand, entry.expansion->inputs.size());
  };
  std::vector<char> is_read(slots.size()), is_needed(entries.size());
  for (const int slot : wanted) is_read[slot] = true;
  for (int k = static_cast<int>(entries.size()) - 1; k >= 0; --k) {
    const Entry& entry = entries[k];
    const auto products = std::span(is_read).subspan(entry.first_product, entry.expansion->products.size());
    is_needed[k] = entry.expansion->has_effects || std::ranges::count(products, true);
    for (const int slot : operands_of(entry)) is_read[slot] |= is_needed[k];
  }
  for (int k = 0; k < std::ssize(entries); ++k) {
    if (!is_needed[k]) continue;
    const Entry& entry = entries[k];
    Values given;
    for (const int slot : operands_of(entry)) given.push_back(values[slot]);
    Instance instance = instantiate(*entry.expansion, given, numbers.data() + entry.first_number, entry.line);
    std::ranges::copy(instance.products, values.begin() + entry.first_product);
    visit(entry, instance);
  }
}

Tape& tape() { return current_tape; }

uint64_t tape_version() { return version; }

Tape take_tape() {
  ++version;
  return std::exchange(current_tape, {});
}

void flush(const Tape& earlier, const std::vector<std::pair<StoragePtr, int>>& storages) {
  std::vector<int> wanted;
  for (const auto& [storage, slot] : storages) wanted.push_back(slot);
  Values values = earlier.input_values();
  earlier.replay(wanted, values, [&](const Tape::Entry& entry, Instance& instance) {
    if (instance.effects.empty()) return;
    Fallible fallible{std::move(instance.effects), instance.products};
    for (size_t k = 0; k < entry.written.size(); ++k) {
      const StoragePtr storage = entry.written[k].lock();
      if (!storage) continue;
      const int before = earlier.operands[entry.first_operand + entry.expansion->products[k].input];
      fallible.writes.push_back({storage, values[before], instance.products[k]});
    }
    flushed.push_back(std::move(fallible));
  });
  for (const auto& [storage, slot] : storages) storage->set_value(values[slot]);
}

void flush_tape() {
  if (current_tape.entries.empty() || is_expanding) return;
  std::vector<std::pair<StoragePtr, int>> storages;
  for (const StoragePtr& storage : Storage::pending()) {
    if (storage->slot() != kNoSlot) storages.emplace_back(storage, storage->slot());
  }
  flush(take_tape(), storages);
}

std::vector<Fallible> take_fallible() { return std::exchange(flushed, {}); }

bool is_sync_due() { return live_nodes() + current_tape.node_count - nodes_after_sync > kMaxPendingNodes; }

void note_sync() { nodes_after_sync = live_nodes(); }

}  // namespace tx::device
