#include "ir/structure.h"

#include "ir/layout.h"
#include "support/error.h"

namespace tx {
namespace {

void append_list(std::string& key, const Ints& values) {
  append_number(key, std::ssize(values));
  for (const int64_t value : values) append_number(key, value);
}

void append_text(std::string& key, const std::string& text) {
  append_number(key, std::ssize(text));
  key += text;
}

void append_list(std::string& key, const Sizes& sizes) {
  append_number(key, std::ssize(sizes));
  for (const Size& size : sizes) append_size(key, size);
}

void append_layout(std::string& key, const Attributes& attributes) {
  append_text(key, attributes.layout ? attributes.layout->text() : "");
  append_text(key, attributes.streaming ? attributes.streaming->text() : "");
}

class Serialiser {
 public:
  std::string key;

  void add(const Region& region) {
    append_number(key, std::ssize(region.nodes));
    for (const NodePtr& node : region.nodes) add(*node);
    add(region.results);
  }

  void define(const Node& node) { numbers_.emplace(&node, std::ssize(numbers_)); }

 private:
  void add(const Node& node) {
    append_number(key, static_cast<int>(node.op));
    add(node.operands);
    append_number(key, std::ssize(node.types));
    for (const Type& type : node.types) {
      append_number(key, static_cast<int>(type.dtype));
      append_list(key, type.shape);
    }
    if (node.op == Op::Data) {
      append_list(key, node.attributes.steps);
      append_layout(key, node.attributes);
    } else {
      append_attributes(key, node.attributes);
    }
    for (const Value& argument : node.arguments) define(*argument.node);
    for (const Region& region : node.regions) add(region);
    define(node);
  }

  void add(const Values& values) {
    append_number(key, std::ssize(values));
    for (const Value& value : values) {
      const auto found = numbers_.find(value.node.get());
      TX_ASSERT(found != numbers_.end(), name_of(value.op()), " is used outside its scope");
      append_number(key, found->second);
      append_number(key, value.index);
    }
  }

  std::unordered_map<const Node*, int64_t> numbers_;
};

}  // namespace

// Seven bits a byte, the top bit saying that more follow: no number's bytes are a prefix of another's.
void append_number(std::string& key, int64_t number) {
  auto rest = static_cast<uint64_t>(number);
  for (; rest >= 0x80; rest >>= 7) key.push_back(static_cast<char>(rest | 0x80));
  key.push_back(static_cast<char>(rest));
}

// No size is the lowest integer.
void append_size(std::string& key, const Size& size) {
  append_number(key, size.is_symbolic() ? INT64_MIN : int64_t{size});
  if (size.is_symbolic()) append_text(key, size.text());
}

void append_attributes(std::string& key, const Attributes& attributes) {
  for (const Sizes* list : {&attributes.shape, &attributes.starts, &attributes.steps}) append_list(key, *list);
  for (const Ints* list : {&attributes.dims, &attributes.in_bounds}) append_list(key, *list);
  append_number(key, static_cast<int>(attributes.dtype));
  append_number(key, static_cast<int>(attributes.combiner));
  append_number(key, attributes.number);
  append_number(key, attributes.may_drop_nan);
  append_text(key, attributes.name);
  append_number(key, std::ssize(attributes.texts));
  for (const std::string& text : attributes.texts) append_text(key, text);
  append_layout(key, attributes);
}

std::string structure_of(const Region& region) {
  Serialiser serialiser;
  serialiser.add(region);
  return std::move(serialiser.key);
}

Fingerprint fingerprint_of(const Region& region, const Values& arguments) {
  Serialiser serialiser;
  Fingerprint fingerprint;
  const auto identify_leaf = [&](const NodePtr& node) {
    if (node->op != Op::Data) return;
    append_number(serialiser.key, node->attributes.number);
    append_list(serialiser.key, node->attributes.starts);
    if (node->payload) fingerprint.sources.push_back(node->payload);
  };
  for (const Value& argument : arguments) serialiser.define(*argument.node);
  for (const NodePtr& node : region.nodes) identify_leaf(node);
  for (const Value& value : region.captures) {
    serialiser.define(*value.node);
    identify_leaf(value.node);
    if (value.op() != Op::Data) append_number(serialiser.key, static_cast<int64_t>(value.node->stamp));
  }
  serialiser.add(region);
  fingerprint.bytes = std::move(serialiser.key);
  return fingerprint;
}

}  // namespace tx
