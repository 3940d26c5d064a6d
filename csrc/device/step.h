// All the pending work, when it is all on the tape: what a program for it reads and writes.
#pragma once

#include "device/tape.h"

namespace tx::device {

// Where each parameter of a step's program comes from. It serves every step with the same signature.
struct Binding {
  enum class Kind : uint8_t { Memory, Slot, Number, Fixed };
  Kind kind;
  int64_t position;  // among the sources, the slots or the numbers. For a fixed scalar, its bits
  DType dtype;
};

class Step {
 public:
  // Null if there is none, or if some of it needs the host.
  static std::unique_ptr<Step> of_pending_work();

  // The new value of a storage.
  struct Result {
    StoragePtr storage;
    int slot;
    int overwrites = -1;     // the source whose memory it takes
    bool is_shared = false;  // something else still sees that source
  };

  const std::string& signature() const { return signature_; }
  const std::vector<Result>& results() const { return results_; }
  // The payloads of the leaves that have one.
  std::vector<Payload> sources() const;

  struct Graph {
    Values results;
    Values sources;
    std::vector<NodePtr> effects;
  };
  Graph record();
  // For leaves of that graph.
  std::vector<Binding> bind(const Values& parameters);

  // Whether the tape is still as it was.
  bool is_current() const { return version_ == tape_version(); }
  // Takes the tape, and gives each result's storage a leaf over its payload. Returns the program's pointers.
  // `addresses`: of the sources, then of the results that overwrite none.
  std::vector<uintptr_t> begin(const std::vector<Binding>& bindings, const std::vector<uintptr_t>& addresses,
                               const std::vector<Payload>& payloads);
  // Makes it all pending again, as nodes.
  void undo();

 private:
  void require_current() const;

  uint64_t version_ = tape_version();
  std::string signature_;
  std::vector<Result> results_;
  std::vector<int> source_slots_;
  ValueMap<Binding> bindings_;
  Tape tape_;
  Values leaves_;  // of the results
  std::vector<uint64_t> scalars_;
};

}  // namespace tx::device
