// The storages of the lazy device. Each has an address that no memory has, from which it can be found again.
#pragma once

#include "ir/graph.h"

namespace tx::device {

class Storage : public std::enable_shared_from_this<Storage> {
 public:
  // `strides` have no gaps; empty means row-major.
  static std::shared_ptr<Storage> create(Value value, Ints strides);
  // The storage that holds this address, or null.
  static std::shared_ptr<Storage> find(uintptr_t address);
  // Those whose value has yet to be computed, the oldest value first.
  static std::vector<std::shared_ptr<Storage>> pending();

  ~Storage();
  uintptr_t address() const;

  Value value;  // a data leaf once it has been computed
  Ints strides;
  Payload sharding;  // how it is marked, if it is
  Payload layout;    // the one that to_layout gave it, if any
  Payload alias;     // if it is a view or a stream: of what. `value` then only gives its size
  Payload failure;   // why the value is lost, if it is

 private:
  size_t slot_ = 0;
};

// Whether so much has been recorded since `note_sync` that it should run now.
bool is_sync_due();
void note_sync();

}  // namespace tx::device
