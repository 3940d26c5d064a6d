// The two kinds of failure, and the string helpers that messages are made with.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace tx {

// The user's program breaks a rule. Python adds the torch op and the user's line.
struct RuleError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A bug in torch_ext.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  // A process-wide locale could put digit separators into generated code.
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class Items, class Format>
std::string join(const Items& items, Format format) {
  std::string text;
  const char* separator = "";
  for (const auto& item : items) {
    text += separator;
    text += format(item);
    separator = ", ";
  }
  return text;
}

template <class Items>
std::string join(const Items& items) {
  return join(items, [](const auto& item) { return str(item); });
}

}  // namespace tx

#define TX_ASSERT(condition, ...)                                                              \
  do {                                                                                         \
    if (!(condition)) throw ::tx::InternalError(::tx::str("bug in torch_ext: ", __VA_ARGS__)); \
  } while (false)
