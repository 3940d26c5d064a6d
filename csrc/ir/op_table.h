// Every primitive, once: its name, its kind for fusion, its type rule, the dtypes that it accepts and its attributes.
// All primitives but `check` and `call` are total: an index is clamped, and an integer division by zero
// gives some value. The recorder puts a `check` before them. So passes may move or drop them freely.
// A window's start and length are not clamped here: the recorder computes them so that they always fit.
#pragma once

#include <cstdint>
#include <string_view>

// clang-format off
#define TX_OP_TABLE(X)                                                                                                \
  /* A tensor or scalar from outside. LoweringContext turns each into a parameter or a constant. */                   \
  X(Data,         "data",          Leaf,      declared,      Any,     Data)                                           \
  X(Parameter,    "parameter",     Leaf,      declared,      Any,     Parameter)                                      \
  X(Argument,     "argument",      Leaf,      declared,      Any,     Declared)     /* a loop's carry */              \
  X(Constant,     "constant",      Generator, declared,      Any,     Constant)                                       \
  X(Iota,         "iota",          Generator, iota,          Integer, Iota)                                           \
  X(Size,         "size",          Generator, size,          Any,     Formula)                                        \
  X(Undefined,    "undefined",     Stored,    declared,      Any,     Declared)     /* memory yet to be written */    \
  X(Neg,          "neg",           Cheap,     unary,         Number,  None)                                           \
  X(Abs,          "abs",           Cheap,     unary,         Number,  None)                                           \
  X(Not,          "not",           Cheap,     unary,         Logical, None)                                           \
  X(Floor,        "floor",         Cheap,     unary,         Float,   None)                                           \
  X(Ceil,         "ceil",          Cheap,     unary,         Float,   None)                                           \
  X(Round,        "round",         Cheap,     unary,         Float,   None)         /* ties to even */                \
  X(Sqrt,         "sqrt",          Costly,    unary,         Float,   None)                                           \
  X(Exp,          "exp",           Costly,    unary,         Float,   None)                                           \
  X(Expm1,        "expm1",         Costly,    unary,         Float,   None)                                           \
  X(Log,          "log",           Costly,    unary,         Float,   None)                                           \
  X(Log1p,        "log1p",         Costly,    unary,         Float,   None)                                           \
  X(Tanh,         "tanh",          Costly,    unary,         Float,   None)                                           \
  X(Erf,          "erf",           Costly,    unary,         Float,   None)                                           \
  X(Sin,          "sin",           Costly,    unary,         Float,   None)                                           \
  X(Cos,          "cos",           Costly,    unary,         Float,   None)                                           \
  X(Convert,      "convert",       Cheap,     convert,       Native,  Convert)                                        \
  X(Bitcast,      "bitcast",       Cheap,     bitcast,       Any,     Convert)                                        \
  X(Real,         "real",          Cheap,     part,          Any,     None)                                           \
  X(Imag,         "imag",          Cheap,     part,          Any,     None)                                           \
  X(Complex,      "complex",       Cheap,     complex,       Float,   None)                                           \
  X(Add,          "add",           Cheap,     binary,        Number,  None)                                           \
  X(Sub,          "sub",           Cheap,     binary,        Number,  None)                                           \
  X(Mul,          "mul",           Cheap,     binary,        Number,  None)                                           \
  X(Div,          "div",           Costly,    binary,        Number,  None)         /* integers round to zero */      \
  X(Rem,          "rem",           Costly,    binary,        Number,  None)         /* the dividend's sign */         \
  X(Pow,          "pow",           Costly,    binary,        Number,  None)                                           \
  X(Atan2,        "atan2",         Costly,    binary,        Float,   None)                                           \
  X(Max,          "max",           Cheap,     binary,        Native,  None)         /* NaN wins */                    \
  X(Min,          "min",           Cheap,     binary,        Native,  None)                                           \
  X(And,          "and",           Cheap,     binary,        Logical, None)                                           \
  X(Or,           "or",            Cheap,     binary,        Logical, None)                                           \
  X(Xor,          "xor",           Cheap,     binary,        Logical, None)                                           \
  X(ShiftLeft,    "shift_left",    Cheap,     binary,        Integer, None)         /* too far: all bits leave */     \
  X(ShiftRight,   "shift_right",   Cheap,     binary,        Integer, None)         /* keeps the sign */              \
  X(Eq,           "eq",            Cheap,     compare,       Native,  None)                                           \
  X(Ne,           "ne",            Cheap,     compare,       Native,  None)                                           \
  X(Lt,           "lt",            Cheap,     compare,       Native,  None)                                           \
  X(Le,           "le",            Cheap,     compare,       Native,  None)                                           \
  X(Select,       "select",        Cheap,     select,        Any,     None)                                           \
  X(MulAdd,       "mul_add",       Cheap,     ternary,       Float,   None)                                           \
  X(Broadcast,    "broadcast",     View,      broadcast,     Any,     Broadcast)                                      \
  X(Reshape,      "reshape",       View,      reshape,       Any,     Reshape)                                        \
  X(Transpose,    "transpose",     View,      transpose,     Any,     Transpose)                                      \
  X(Reverse,      "reverse",       View,      reverse,       Any,     Reverse)                                        \
  X(Slice,        "slice",         View,      slice,         Any,     Slice)                                          \
  X(DynamicSlice, "dynamic_slice", View,      dynamic_slice, Any,     DynamicSlice) /* x, a start a dimension */      \
  /* x, fill, then a start and then a length for each of dims. From its length on it is fill. */                      \
  X(Window,       "window",        View,      window,        Any,     Window)                                         \
  X(Pad,          "pad",           Cheap,     pad,           Any,     Pad)          /* x, fill */                     \
  /* x, an index tensor for each of dims. The result has the indices' shape, then x's other dimensions. */            \
  X(Gather,       "gather",        Costly,    gather,        Any,     Gather)                                         \
  X(Reduce,       "reduce",        Reduction, reduce,        Native,  Reduce)                                         \
  X(Cumulative,   "cumulative",    Stored,    cumulative,    Number,  Cumulative)                                     \
  X(Concat,       "concat",        Stored,    concat,        Any,     Concat)                                         \
  /* The positions of the first elements of each row, in order of their values. */                                    \
  /* NaN is the largest, and equal elements keep their order. */                                                      \
  X(Order,        "order",         Stored,    order,         Native,  Order)                                          \
  X(Shard,        "shard",         Stored,    unary,         Any,     Shard)                                          \
  X(Copy,         "copy",          Stored,    unary,         Any,     None)         /* forces dense storage */        \
  /* These give their operand a layout. csrc/layout makes and verifies them. */                                       \
  X(ToLayout,     "to_layout",     Stored,    declared,      Any,     Relayout)                                       \
  X(ViewLayout,   "view_layout",   View,      declared,      Any,     Relayout)                                       \
  X(StreamLayout, "stream_layout", Stored,    declared,      Any,     Stream)                                         \
  /* What they are lowered to. The flat elements that hold the operand in `layout`, and the way back. */              \
  X(Raw,          "raw",           Stored,    declared,      Any,     Relayout)                                       \
  X(FromRaw,      "from_raw",      View,      declared,      Any,     Relayout)                                       \
  X(Pull,         "pull",          View,      unary,         Any,     Stream)       /* each reader runs its stream */ \
  X(Dot,          "dot",           Stored,    dot,           Number,  None)         /* [..., m, k] by [..., k, n] */  \
  /* A chosen kernel: a pure ATen op. The recorder gives it only what it accepts. */                                  \
  X(Aten,         "aten",          Stored,    declared,      Any,     Aten)                                           \
  X(UpdateSlice,  "update_slice",  Update,    update_slice,  Any,     Update)       /* x, update, starts */           \
  /* update_slice, with a length for each of dims after the starts. Only that much is written. */                     \
  X(UpdateWindow, "update_window", Update,    update_window, Any,     Update)                                         \
  /* x, updates, indices: gather's mirror. Applied in order by the combiner; `copy` replaces. */                      \
  X(Scatter,      "scatter",       Update,    scatter,       Any,     Scatter)                                        \
  X(While,        "while",         Control,   declared,      Any,     Loop)         /* carries, then captures */      \
  X(Cond,         "cond",          Control,   declared,      Any,     None)         /* predicate, then captures */    \
  X(Composite,    "composite",     Control,   declared,      Any,     Composite)                                      \
  X(Check,        "check",         Effect,    declared,      Any,     Effect)       /* holds?, a detail to report */  \
  X(Call,         "call",          Effect,    declared,      Any,     Effect)       /* runs on the host */
// clang-format on

namespace tx {

enum class Op : uint8_t {
#define TX_ENUMERATOR(op, ...) op,
  TX_OP_TABLE(TX_ENUMERATOR)
#undef TX_ENUMERATOR
};

enum class OpKind : uint8_t {
  Leaf,       // already in memory
  Generator,  // made from nothing, anywhere
  View,       // changes the index only
  Cheap,      // one element at a time, and may be computed twice
  Costly,     // one element at a time, computed once
  Reduction,
  Stored,  // always gets a buffer
  Update,  // overwrites part of its first operand
  Control,
  Effect,  // never moved, merged or dropped
};

enum class Domain : uint8_t { Any, Native, Number, Float, Integer, Logical };

struct OpInfo {
  std::string_view name;
  OpKind kind;
  Domain domain;
};

inline constexpr OpInfo kOps[] = {
#define TX_INFO(op, name, kind, rule, domain, attributes) {name, OpKind::kind, Domain::domain},
    TX_OP_TABLE(TX_INFO)
#undef TX_INFO
};

inline const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }
inline OpKind kind_of(Op op) { return info(op).kind; }
inline std::string_view name_of(Op op) { return info(op).name; }

// Whether a result element reads only the operands' elements at the same index.
inline bool is_elementwise(Op op) {
  return (kind_of(op) == OpKind::Cheap || kind_of(op) == OpKind::Costly) && op != Op::Pad && op != Op::Gather;
}

}  // namespace tx
