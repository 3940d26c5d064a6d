// The structure of a graph as bytes. Caches hash these bytes and compare them in full, so two different
// graphs cannot share an entry through a collision.
#pragma once

#include <string>

#include "ir/graph.h"

namespace tx {

void append_number(std::string& key, int64_t number);

void append_size(std::string& key, const Size& size);
void append_attributes(std::string& key, const Attributes& attributes);

// Ops, types, attributes and wiring. The values of data leaves, payloads and source lines are left out.
std::string structure_of(const Region& region);

// For telling whether two recordings of one region are the same program.
struct Fingerprint {
  std::string bytes;             // the structure, the values of literals, and which outer values are read
  std::vector<Payload> sources;  // of the data leaves that have one, which the host must compare
};
Fingerprint fingerprint_of(const Region& region, const Values& arguments);

}  // namespace tx
