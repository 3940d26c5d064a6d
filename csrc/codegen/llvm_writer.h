// Writes LLVM IR as text.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/target.h"
#include "ir/type.h"

namespace tx::codegen {

// A value in a register: bool is i1 here, and an opaque dtype is an integer of its size.
struct Operand {
  std::string name;
  DType dtype = DType::Int64;
  int lanes = 1;
  std::string uniform;  // the scalar in every lane, if that is known

  std::string type() const;
  std::string typed() const { return type() + " " + name; }
};

std::string type_name(DType dtype, int lanes = 1);
std::string vector_of(const std::string& element, int lanes);
// As in the name of an intrinsic: "v16f32".
std::string type_suffix(DType dtype, int lanes);
Operand constant(Bits bits, DType dtype, int lanes = 1);
// <i32 a, i32 b, ...> with its type.
std::string shuffle_mask(const Ints& lanes);
// An instruction that gives this integer or pointer, and hides from LLVM where it comes from. It takes no time.
std::string opaque(const std::string& type, const std::string& value);

class ModuleWriter {
 public:
  explicit ModuleWriter(const Target& target) : target(target) {}

  void declare(const std::string& declaration) { declarations_.insert(declaration); }
  // Whether this is the first time that `name` is asked for, so that the caller must define it.
  bool is_new(const std::string& name) { return defined_.insert(name).second; }
  void define(const std::string& text) { definitions_ += text; }
  // It comes before all that is defined.
  void define_type(const std::string& text) { definitions_.insert(0, text); }
  std::string finish() const;

  const Target target;

 private:
  std::set<std::string> declarations_, defined_;
  std::string definitions_;
};

class FunctionWriter {
 public:
  explicit FunctionWriter(ModuleWriter& module) : module(module) {}

  std::string fresh(const char* prefix = "%v") { return prefix + std::to_string(next_name_++); }
  void line(const std::string& text) { body_ += "  " + text + "\n"; }
  std::string assign(const std::string& instruction);
  Operand assign(const std::string& instruction, DType dtype, int lanes) { return {assign(instruction), dtype, lanes}; }
  // Stack memory, reserved once on entry.
  std::string allocate(const std::string& type, int alignment, std::string name = "");

  void label(const std::string& name) { body_ += name + ":\n"; }
  void jump(const std::string& label) { line("br label %" + label); }
  // A rare target is laid out away from the hot path.
  void branch(const std::string& flag, const std::string& on_true, const std::string& on_false,
              bool false_is_rare = false);

  // Calls a function from outside the module, declaring it. Arguments are (type, name).
  using Arguments = std::vector<std::pair<std::string, std::string>>;
  std::string call(const std::string& result_type, const std::string& function, const Arguments& arguments);

  void finish(const std::string& signature, const std::string& attributes = "", bool has_vectors = true);

  ModuleWriter& module;

 private:
  std::string entry_, body_;
  int next_name_ = 0;
};

}  // namespace tx::codegen
