// The ops that the device has recorded since its last sync, each as a reference to its expansion.
//
// No node is made until something asks for one. The signature grows with the tape, so a step that has run before is
// known without a graph. The caller holds the GIL.
#pragma once

#include <span>

#include "device/expansion.h"
#include "device/storage.h"

namespace tx::device {

// An op that can fail, once it has nodes.
struct Fallible {
  struct Write {
    StoragePtr storage;
    Value before, after;
  };
  std::vector<NodePtr> effects;
  Values products;
  std::vector<Write> writes;
};

struct Tape {
  // A value: from outside the tape, or a product of an entry.
  struct Slot {
    Value input;
    int replaces = kNoSlot;  // the input that its storage held at first
  };

  struct Entry {
    std::shared_ptr<const Expansion> expansion;
    Location line;
    int first_operand, first_number, first_product;
    std::vector<std::weak_ptr<Storage>> written;  // only if it has effects
  };

  // Returns a storage for each product. `leaves` are the inputs for which `storages` has a null, or has ended.
  std::vector<StoragePtr> append(const std::shared_ptr<const Expansion>& expansion,
                                 std::span<const StoragePtr> storages, const Values& leaves,
                                 const std::vector<double>& given, Location line);

  // Makes the nodes of the entries that the `wanted` slots or an effect need. `values` has those of the inputs, and
  // gets the others. `visit` sees each entry's instance.
  void replay(const std::vector<int>& wanted, Values& values,
              const std::function<void(const Entry&, Instance&)>& visit) const;
  Values input_values() const;

  std::vector<Entry> entries;
  std::vector<Slot> slots;
  std::vector<int> operands;
  std::vector<double> numbers;
  // Equal for two tapes that one program serves.
  std::string signature;
  int64_t node_count = 0;
  bool needs_host = false;

 private:
  int slot_of(const Value& input);
  std::optional<Value> as_number(const Entry& entry, const Node& product) const;

  std::unordered_map<const Node*, int> leaf_slots_;
};

Tape& tape();
// Changes whenever the tape does.
uint64_t tape_version();
Tape take_tape();

// Gives each storage on the tape its nodes, and starts a new tape.
void flush_tape();
// The same for an earlier tape, whose slots these storages are to have.
void flush(const Tape& earlier, const std::vector<std::pair<StoragePtr, int>>& storages);
// Those of the tapes that have been flushed since the last call.
std::vector<Fallible> take_fallible();

// Whether so much has been recorded since `note_sync` that it should run now. Unused entries count until a flush.
bool is_sync_due();
void note_sync();

}  // namespace tx::device
