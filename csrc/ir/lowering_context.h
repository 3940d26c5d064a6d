// Closes a recorded graph: decides which leaves are parameters, numbers them, and gives the cache key.
#pragma once

#include "ir/facts.h"

namespace tx {

// What becomes of a scalar that is 0, 1 or -1.
enum class SpecialScalars : uint8_t {
  UnlessParameter,
  Inline,
  DeviceData,
  Frozen,  // every scalar is a constant, as in a decomposition, whose parameters are exactly its operands
};

// Cond and body take the carries, then the captured values. The body hands the captured values on.
struct LoopSignature {
  std::vector<Type> cond_inputs, body_inputs, body_outputs;
};

class LoweringContext {
 public:
  struct Request {
    Values outputs;
    std::vector<NodePtr> effects;
    Values inputs;                                // parameters 0..n-1, used or not
    std::vector<std::pair<Value, Value>> writes;  // a leaf, and what its memory is to hold afterwards
    Values last_inputs;                           // parameters after all others
  };

  LoweringContext(SpecialScalars policy, const Request& request);

  // Equal for two graphs that differ only in the values of their leaves.
  const std::string& structure() const { return structure_; }

  // The leaves whose device-data flag is clear, as (position among the leaves, bits). Together with
  // `structure` they identify the computation.
  using Constants = std::vector<std::pair<int64_t, Bits>>;
  Constants constants() const;
  // Sets the flag of each literal that is not among the constants of an earlier graph of this structure.
  void keep_constant_only(const Constants& earlier);

  Values parameters() const;  // the leaves, in id order
  // The payloads of the checks and calls, in the order in which the computation numbers them.
  std::vector<Payload> handlers() const;
  const Values& leaves() const { return leaves_; }

  const Region& recorded() const { return body_; }
  Computation computation(const std::string& name, const Facts& facts = {}) const;
  std::vector<LoopSignature> loop_signatures() const;

 private:
  Region body_;
  Values leaves_;
  std::vector<bool> device_data_;  // the flag of each leaf
  Values written_;
  std::string structure_;
};

}  // namespace tx
