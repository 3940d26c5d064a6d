#include "nest/printer.h"

namespace tx::nest {
namespace {

std::string bracketed(const Expr& expr) { return text_of(expr, true); }

std::string element_text(const Tensor& tensor, const Exprs& indices) {
  return str(tensor.name, "[", indices.empty() ? "()" : join(indices, bracketed), "]");
}

struct Infix {
  const char* symbol;
  int binding;  // the higher, the tighter
};

std::optional<Infix> infix_of(const Formula& formula) {
  switch (formula.op) {
    case Op::Eq: return Infix{"==", 1};
    case Op::Ne: return Infix{"!=", 1};
    case Op::Lt: return Infix{"<", 1};
    case Op::Le: return Infix{"<=", 1};
    case Op::Add: return Infix{"+", 2};
    case Op::Sub: return Infix{"-", 2};
    case Op::Mul: return Infix{"*", 3};
    case Op::Div: return is_float(formula.dtype) ? std::optional(Infix{"/", 3}) : std::nullopt;
    default: return std::nullopt;
  }
}

class Printer {
 public:
  std::string run(const Nest& nest) {
    const auto declare = [](const TensorPtr& tensor) { return tensor->name + ": " + type_text(*tensor); };
    line(str("nest(", join(nest.inputs, declare), ") -> (", join(nest.outputs, declare), "):"));
    print(nest.body, [] {});
    return text_;
  }

 private:
  void line(const std::string& text) { text_ += indent_ + text + "\n"; }

  void print(const Block& block, const std::function<void()>& print_end) {
    indent_ += "  ";
    for (const Statement& statement : block) {
      std::visit([&](const auto& part) { print(part); }, static_cast<const Statement::variant&>(statement));
    }
    print_end();
    indent_.resize(indent_.size() - 2);
  }

  void print(const For& loop) {
    const auto& [variable, begin, end] = loop.loop;
    const std::optional<Reduction>& reduction = loop.reduction;
    const bool is_sum = reduction && reduction->combiner == Op::Add;
    if (reduction) line(reduction->total->name + (is_sum ? " = 0" : " = lowest"));
    line(str(loop.is_parallel ? "parallel " : "", "for ", text_of(variable), " in range(",
             begin == 0 ? "" : bracketed(begin) + ", ", bracketed(end), "):"));
    print(loop.body, [&] {
      if (!reduction) return;
      const std::string &total = reduction->total->name, term = after_shared_parts(reduction->term);
      line(is_sum ? total + " += " + term : str(total, " = max(", total, ", ", term, ")"));
    });
  }

  void print(const Allocate& allocate) {
    line(str("allocate ", allocate.tensor->name, ": ", tx::name_of(allocate.tensor->dtype), "[",
             join(allocate.extents, [](const Expr& extent) { return text_of(extent); }), "] in ",
             name_of(allocate.memory), allocate.is_on_heap ? ", from the heap" : ""));
  }

  void print(const Window& window) {
    line(str(window.tensor->name, " holds [", join(window.extents, bracketed), "] from [",
             join(window.origin, bracketed), "]"));
  }

  void print(const Store& store) {
    const std::string value = after_shared_parts(store.value);
    line(element_text(*store.tensor, store.indices) + " = " + value);
  }

  void print(const Check& check) {
    const std::optional<Expr>& extent = check.tensor->shape[check.dim];
    line("check 0 <= " + text_of(check.index) + (extent ? " < " + text_of(*extent) : ""));
  }

  // A part that is used twice gets a line and a name, as writing it out could take exponential space.
  std::string after_shared_parts(const FormulaPtr& formula) {
    names_.clear();
    std::map<FormulaPtr, int> uses;
    for_each_part(formula, [&](const FormulaPtr& part) {
      for (const FormulaPtr& operand : part->operands) ++uses[operand];
    });
    for_each_part(formula, [&](const FormulaPtr& part) {
      if (part->kind != FormulaKind::Apply || uses[part] < 2) return;
      const std::string name = str("t", names_.size());
      line(name + " = " + text(part));
      names_[part] = name;
    });
    return text(formula);
  }

  std::string text(const FormulaPtr& formula, int binding_around = 0) const {
    if (names_.contains(formula)) return names_.at(formula);
    switch (formula->kind) {
      case FormulaKind::Constant: return scalar_text(formula->bits, formula->dtype);
      case FormulaKind::Load: return element_text(*formula->tensor, formula->indices);
      case FormulaKind::Total: return formula->name;
      case FormulaKind::Index: {
        const std::string index = text_of(formula->indices[0]);
        return binding_around > 1 && index.find(' ') != std::string::npos ? "(" + index + ")" : index;
      }
      default: break;
    }
    if (const std::optional<Infix> infix = infix_of(*formula)) {
      const std::string both = str(text(formula->operands[0], std::max(infix->binding, 2)), " ", infix->symbol, " ",
                                   text(formula->operands[1], infix->binding + 1));
      return infix->binding < binding_around ? "(" + both + ")" : both;
    }
    return str(formula->op == Op::Convert ? tx::name_of(formula->dtype) : tx::name_of(formula->op), "(",
               join(formula->operands, [&](const FormulaPtr& operand) { return text(operand); }), ")");
  }

  std::string text_, indent_;
  std::map<FormulaPtr, std::string> names_;
};

}  // namespace

std::string type_text(const Tensor& tensor) {
  const auto extent_text = [](const std::optional<Expr>& extent) { return extent ? bracketed(*extent) : "None"; };
  return str(tx::name_of(tensor.dtype), "[", join(tensor.shape, extent_text), "]");
}

std::string print(const Nest& nest) { return Printer().run(nest); }

}  // namespace tx::nest
