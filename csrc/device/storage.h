// The storages of the lazy device. Each has an address that no memory has, from which it can be found again.
#pragma once

#include "device/dlpack.h"
#include "ir/graph.h"

namespace tx::device {

inline constexpr int kNoSlot = -1;

// While it is set, this thread records on stand-ins, to find an op's expansion.
inline thread_local bool is_expanding = false;

class Storage : public std::enable_shared_from_this<Storage> {
 public:
  // `strides` have no gaps; empty means row-major.
  static std::shared_ptr<Storage> create(Value value, Ints strides);
  // The storage that holds this address, or null.
  static std::shared_ptr<Storage> find(uintptr_t address);
  // Those whose value has yet to be computed, in no order.
  static std::vector<std::shared_ptr<Storage>> pending();

  ~Storage();
  uintptr_t address() const;

  const Type& type() const { return value_.type(); }
  bool is_computed() const { return slot_ == kNoSlot && value_.op() == Op::Data; }
  // Nothing but its value matters to an op that reads it.
  bool is_plain() const { return !sharding && !layout && !alias && !failure && !outdated && !type().layout; }

  // A data leaf once it has been computed. Asking for one that is on the tape turns the whole tape into nodes.
  const Value& value();
  void set_value(Value value) { std::swap(value_, value), slot_ = kNoSlot; }

  // Where the tape has its value. `like` only gives the type.
  int slot() const { return slot_; }
  void set_slot(int slot, Value like) { std::swap(value_, like), slot_ = slot; }

  Ints strides;
  Payload sharding;  // how it is marked, if it is
  Payload layout;    // the one that to_layout gave it, if any
  Payload alias;     // if it is a view or a stream: of what. Its value then only gives its size
  Payload failure;   // why the value is lost, if it is
  Payload memory;    // if it may be the same memory as others: its links to them, which a write must follow
  Payload outdated;  // a flag that says whether it has missed such a write

 private:
  Value value_;
  int slot_ = kNoSlot;
  size_t row_ = 0;  // in the table of all storages
  bool is_stand_in_ = is_expanding;
};
using StoragePtr = std::shared_ptr<Storage>;

// A tensor that refers to a storage, which it keeps alive. The receiver calls its deleter.
dlpack::ManagedTensor* tensor_over(StoragePtr storage, Ints shape, Ints strides);
dlpack::ManagedTensor* tensor_over(StoragePtr storage);

}  // namespace tx::device
