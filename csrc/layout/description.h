// Types and streams as lists of integers, which is how generated code hands them to the runtime.
#pragma once

#include "layout/transfers.h"

namespace tx::layout {

class DescriptionWriter {
 public:
  void add(int64_t number) { numbers.push_back(number); }
  void add(const Ints& list);
  void add(const LayoutPtr& layout);
  void add(const Type& type);
  void add(const Streaming& streaming, const Arrangement& source);

  Ints numbers;
};

class DescriptionReader {
 public:
  explicit DescriptionReader(const int64_t* numbers) : next_(numbers) {}

  int64_t number() { return *next_++; }
  Ints list();
  LayoutPtr layout();
  Type type();
  Stream stream();

 private:
  const int64_t* next_;
};

}  // namespace tx::layout
