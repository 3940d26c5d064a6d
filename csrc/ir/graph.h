// The graph IR: immutable nodes that own their operands, so a value keeps alive just what computes it.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/attributes.h"

namespace tx {

struct Node;
using NodePtr = std::shared_ptr<const Node>;

// One result of a node.
struct Value {
  NodePtr node;
  int index = 0;

  const Type& type() const;
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }
  Op op() const;
  const Value& operand(size_t position) const;
  template <class Own>
  const Own& as() const;
  bool operator==(const Value&) const = default;
};
using Values = std::vector<Value>;

struct ValueHash {
  size_t operator()(const Value& value) const { return std::hash<NodePtr>()(value.node) + value.index; }
};
template <class T>
using ValueMap = std::unordered_map<Value, T, ValueHash>;
using ValueSet = std::unordered_set<Value, ValueHash>;

// The name of a call without operands, after which a program cannot fail. No parameter is written before it.
inline constexpr char kCommit[] = "commit";

// Where a `data` leaf comes from. With the policy, this settles its device-data flag.
enum class Origin : uint8_t {
  Tensor,        // memory whose contents are not known here
  ScalarTensor,  // a 0-dim tensor whose value is known
  Literal,       // a Python number in the user's code
  DeviceData,    // a scalar whose flag is set by hand
  Inlined,       // a scalar whose flag is cleared by hand
};

// Something of the host's that a node stands for: a tensor, a function to call, an error to raise.
using Payload = std::shared_ptr<void>;

struct SourceLine {
  std::string file;
  int line = 0;
  std::string variables;  // for the length of a slice: the loop variables that it depends on
};
using Location = std::shared_ptr<const SourceLine>;
// For an error: " at file:line", or nothing.
std::string place_text(const Location& location);

// A straight run of nodes. It may read any value of the regions around it.
struct Region {
  int depth = 0;
  std::vector<NodePtr> nodes;  // in the order recorded, which is the order of effects
  Values results;
  Values captures;  // what it reads from outside, its own loop's arguments aside

  bool has_effects() const;
};

[[noreturn]] void throw_wrong_attributes(Op op);

struct Node {
  Op op;
  Values operands;
  std::vector<Type> types;
  Attributes attributes;
  Origin origin = Origin::Tensor;
  Payload payload;
  Location location;

  // A loop has one list of arguments, which regions[0] (cond) and regions[1] (body) both read.
  // A cond has none, and runs regions[0] if its predicate holds, else regions[1].
  // A composite has one for each operand. Its regions, the decomposition and perhaps a lowering, read nothing else.
  Values arguments;
  std::vector<Region> regions;

  int depth = 0;       // how many regions enclose it
  uint64_t stamp = 0;  // grows with the time of creation
  bool has_effects = false;

  const Type& type() const { return types.front(); }
  // Its attributes, which must be of this type.
  template <class Own>
  const Own& as() const {
    const Own* const own = std::get_if<Own>(&attributes);
    if (!own) throw_wrong_attributes(op);
    return *own;
  }
  Node();
  Node(const Node&) = delete;
  ~Node();
};

int64_t live_nodes();  // in the whole process

inline const Type& Value::type() const { return node->types[index]; }
inline Op Value::op() const { return node->op; }
inline const Value& Value::operand(size_t position) const { return node->operands[position]; }
template <class Own>
const Own& Value::as() const {
  return node->as<Own>();
}

Values results_of(const NodePtr& node);
std::vector<Type> types_of(const Values& values);

// The bits of a constant, or of a leaf's scalar.
Bits bits_in(const Node& node);
// The dimensions along which the node's start is known to need no clamping. None unless it has starts.
const Ints& in_bounds_of(const Node& node);
// The dimensions of a window, or of an update, that have a length.
const Ints& limited_dims_of(const Node& node);
// The layout that the node gives or reads, or null.
LayoutPtr layout_in(const Node& node);
inline bool is_stream(const Node& node) { return std::holds_alternative<attr::Stream>(node.attributes); }

// The bits of a constant, or of a constant that is broadcast.
std::optional<Bits> uniform_constant(const Value& value);

// Whether it is the value of a formula, as a `size` or as a leaf.
inline bool is_size(const Value& value) {
  return value.op() == Op::Size || (value.op() == Op::Data && value.as<attr::Data>().size);
}
// The value of an int64 that is a constant or a size.
std::optional<Size> size_in(const Value& value);

// The region at `depth` that computes `results` and runs `effects`. Unreachable nodes are left out.
Region collect_region(Values results, const std::vector<NodePtr>& effects, int depth);

// The data leaves that `value` is computed from. Nothing if it also needs a loop's carry or a call.
std::optional<Values> leaves_behind(const Value& value);

// A closed program: every leaf is a parameter or a constant.
struct Computation {
  std::string name;
  Values parameters;
  Region body;
  // The last results are the final values of these parameters, in this order.
  Ints written;

  size_t output_count() const { return body.results.size() - written.size(); }
};

// Calls `visit` on every node of a region and of the regions inside it, outer nodes first.
template <class Visit>
void for_each_node(const Region& region, Visit&& visit) {
  for (const NodePtr& node : region.nodes) {
    visit(node);
    for (const Region& inner : node->regions) for_each_node(inner, visit);
  }
}

// Whether `matches` holds for the node, or for one in its regions.
template <class Matches>
bool is_or_holds(const Node& node, const Matches& matches) {
  return matches(node) || std::ranges::any_of(node.regions, [&](const Region& region) {
           return std::ranges::any_of(region.nodes, [&](const NodePtr& inner) { return is_or_holds(*inner, matches); });
         });
}

// The nodes behind `values` that match, and the loops, branches and composites that hold such a node.
Values matching_nodes(const Values& values, const std::function<bool(const Node&)>& matches);

// Whether it adds or subtracts two float products, up to views and signs. With one of them fused, and so not rounded,
// equal products would no longer cancel.
bool combines_two_products(const Node& node);

// Whether it is, or holds, a composite that is declared to have a side effect.
bool has_side_effect(const Node& node);

// How many operands and results read each value.
ValueMap<int> count_uses(const Region& region);

}  // namespace tx
