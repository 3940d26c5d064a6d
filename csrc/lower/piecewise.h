// Restricts a fused kernel to one part of a stream.
#pragma once

#include <map>
#include <set>

#include "ir/builder.h"
#include "loop/program.h"

namespace tx::loop {

// For each dimension of a value, the dimension of the kernel's loops that it follows. One of extent 1 may have -1.
using LoopDims = Ints;

// The streams that computing `root` reads.
class StreamReads {
 public:
  struct Read {
    Value pull;
    std::optional<LoopDims> dims;  // set if it is read in one way only, and that way reads a box for a box
  };

  StreamReads(const Value& root, const ValueMap<Place>& places);
  const std::vector<Read>& reads() const { return reads_; }

 private:
  void visit(const Value& value, const std::optional<LoopDims>& dims);

  const ValueMap<Place>& places_;
  std::set<std::pair<const Node*, std::optional<LoopDims>>> seen_;
  std::vector<Read> reads_;
};

// A box of the kernel's loops. An origin is null where the box is whole.
struct LoopBox {
  Shape extents;
  Values origins;
};

// The part of `root` in `box`. `pieces` gives that of each stream which the box follows.
Value restrict_to(Builder& builder, const Value& root, const LoopBox& box, const ValueMap<Value>& pieces,
                  const ValueMap<Place>& places);

}  // namespace tx::loop
