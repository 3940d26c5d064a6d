#include "ir/structure.h"

#include "ir/layout.h"
#include "support/error.h"

namespace tx {
namespace {

class FieldWriter {
 public:
  explicit FieldWriter(std::string& key) : key_(key) {}

  template <class Field>
    requires std::is_integral_v<Field> || std::is_enum_v<Field>
  void operator()(Field field) {
    append_number(key_, static_cast<int64_t>(field));
  }
  void operator()(const Size& size) { append_size(key_, size); }
  void operator()(const std::string& text) { append_number(key_, std::ssize(text)), key_ += text; }
  void operator()(const Type& type) { (*this)(type.dtype), (*this)(type.shape), (*this)(type.layout); }
  void operator()(const std::optional<Size>& size) { (*this)(size ? Sizes{*size} : Sizes{}); }

  template <class Item>
  void operator()(const std::vector<Item>& items) {
    append_number(key_, std::ssize(items));
    for (const Item& item : items) (*this)(item);
  }

  template <class Described>
  void operator()(const std::shared_ptr<const Described>& described) {
    (*this)(described ? described->text() : std::string());
  }

 private:
  std::string& key_;
};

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
    FieldWriter write(key);
    for (const Type& type : node.types) write(type.dtype), write(type.shape);
    if (node.op == Op::Data) {
      write(node.as<attr::Data>().strides), write(node.type().layout);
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
  if (size.is_symbolic()) FieldWriter{key}(size.text());
}

void append_attributes(std::string& key, const Attributes& attributes) {
  FieldWriter write(key);
  const auto write_all = [&](const auto&... fields) { (write(fields), ...); };
  std::visit([&](const auto& own) { std::apply(write_all, own.fields()); }, attributes);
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
    FieldWriter write(serialiser.key);
    write(node->as<attr::Data>().bits), write(node->as<attr::Data>().size);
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
