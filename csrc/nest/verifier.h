#pragma once

#include "nest/statement.h"

namespace tx::nest {

// A nest in which every variable, size, total and tensor is used only inside the scope that defines it, and no
// buffer is shared by threads that each write their own contents to it. The planner and the lowering take nothing
// else, and the constructor is the only way to one, so the check cannot be skipped.
class VerifiedNest {
 public:
  // Throws InternalError: a user's mistakes are caught before there are statements.
  explicit VerifiedNest(Nest nest);

  const Nest& operator*() const { return nest_; }
  const Nest* operator->() const { return &nest_; }

 private:
  Nest nest_;
};

}  // namespace tx::nest
