#pragma once

namespace tx::loop {

// What becomes of an allocation whose size depends on a loop variable.
enum class LoopAllocations {
  Relax,  // its maximum over the loop's range is reserved outside the loop
  Keep,   // it is made anew at every step
  Error,  // it is refused
};

}  // namespace tx::loop
