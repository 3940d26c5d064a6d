// Every primitive, once: its name, its kind for fusion, its type rule and the dtypes that it accepts.
// All primitives but `check` and `call` are total: an index is clamped, and an integer division by zero
// gives some value. The recorder puts a `check` before them. So passes may move or drop them freely.
// A window's start and length are not clamped here: the recorder computes them so that they always fit.
// A reduce with `steps` is a maximum whose readers do not need its NaN.
#pragma once

#include <cstdint>
#include <string_view>

// clang-format off
#define TX_OP_TABLE(X)                                                                                    \
  /* A tensor or scalar from outside. LoweringContext turns each into a parameter or a constant. */       \
  X(Data,         "data",          Leaf,        declared,      Any)                                       \
  X(Parameter,    "parameter",     Leaf,        declared,      Any)     /* number, steps: its strides */  \
  X(Argument,     "argument",      Leaf,        declared,      Any)     /* a loop's carry */              \
  X(Constant,     "constant",      Generator,   declared,      Any)     /* number: its bits */            \
  X(Iota,         "iota",          Generator,   iota,          Integer) /* counts along dims[0] */        \
  X(Size,         "size",          Generator,   size,          Any)     /* the value of starts[0] */      \
  X(Undefined,    "undefined",     Stored,      declared,      Any)     /* memory that is yet to be written */ \
  X(Neg,          "neg",           Cheap,       unary,         Number)                                    \
  X(Abs,          "abs",           Cheap,       unary,         Number)                                    \
  X(Not,          "not",           Cheap,       unary,         Logical)                                   \
  X(Floor,        "floor",         Cheap,       unary,         Float)                                     \
  X(Ceil,         "ceil",          Cheap,       unary,         Float)                                     \
  X(Round,        "round",         Cheap,       unary,         Float)   /* ties to even */                \
  X(Sqrt,         "sqrt",          Costly,      unary,         Float)                                     \
  X(Exp,          "exp",           Costly,      unary,         Float)                                     \
  X(Expm1,        "expm1",         Costly,      unary,         Float)                                     \
  X(Log,          "log",           Costly,      unary,         Float)                                     \
  X(Log1p,        "log1p",         Costly,      unary,         Float)                                     \
  X(Tanh,         "tanh",          Costly,      unary,         Float)                                     \
  X(Erf,          "erf",           Costly,      unary,         Float)                                     \
  X(Sin,          "sin",           Costly,      unary,         Float)                                     \
  X(Cos,          "cos",           Costly,      unary,         Float)                                     \
  X(Convert,      "convert",       Cheap,       convert,       Native)                                    \
  X(Bitcast,      "bitcast",       Cheap,       bitcast,       Any)                                       \
  X(Real,         "real",          Cheap,       part,          Any)                                       \
  X(Imag,         "imag",          Cheap,       part,          Any)                                       \
  X(Complex,      "complex",       Cheap,       complex,       Float)                                     \
  X(Add,          "add",           Cheap,       binary,        Number)                                    \
  X(Sub,          "sub",           Cheap,       binary,        Number)                                    \
  X(Mul,          "mul",           Cheap,       binary,        Number)                                    \
  X(Div,          "div",           Costly,      binary,        Number)  /* integers round to zero */      \
  X(Rem,          "rem",           Costly,      binary,        Number)  /* the dividend's sign */         \
  X(Pow,          "pow",           Costly,      binary,        Number)                                    \
  X(Atan2,        "atan2",         Costly,      binary,        Float)                                     \
  X(Max,          "max",           Cheap,       binary,        Native)  /* NaN wins */                    \
  X(Min,          "min",           Cheap,       binary,        Native)                                    \
  X(And,          "and",           Cheap,       binary,        Logical)                                   \
  X(Or,           "or",            Cheap,       binary,        Logical)                                   \
  X(Xor,          "xor",           Cheap,       binary,        Logical)                                   \
  X(ShiftLeft,    "shift_left",    Cheap,       binary,        Integer) /* too far: all bits leave */     \
  X(ShiftRight,   "shift_right",   Cheap,       binary,        Integer) /* keeps a signed type's sign */  \
  X(Eq,           "eq",            Cheap,       compare,       Native)                                    \
  X(Ne,           "ne",            Cheap,       compare,       Native)                                    \
  X(Lt,           "lt",            Cheap,       compare,       Native)                                    \
  X(Le,           "le",            Cheap,       compare,       Native)                                    \
  X(Select,       "select",        Cheap,       select,        Any)                                       \
  X(MulAdd,       "mul_add",       Cheap,       ternary,       Float)                                     \
  /* Operand dimension k becomes result dimension dims[k], with the same extent. */                       \
  X(Broadcast,    "broadcast",     View,        broadcast,     Any)                                       \
  X(Reshape,      "reshape",       View,        reshape,       Any)                                       \
  X(Transpose,    "transpose",     View,        transpose,     Any)                                       \
  X(Reverse,      "reverse",       View,        reverse,       Any)                                       \
  X(Slice,        "slice",         View,        slice,         Any)     /* starts, steps, shape */        \
  X(DynamicSlice, "dynamic_slice", View,        dynamic_slice, Any)     /* x, a start a dimension */      \
  /* x, fill, then a start and then a length for each of dims; steps, shape. From its length on it is fill. */ \
  X(Window,       "window",        View,        window,        Any)                                       \
  X(Pad,          "pad",           Cheap,       pad,           Any)     /* x, fill; starts, shape */      \
  /* x, an index tensor for each of dims. The result has the indices' shape, then x's other dimensions. */ \
  X(Gather,       "gather",        Costly,      gather,        Any)                                       \
  X(Reduce,       "reduce",        Reduction,   reduce,        Native)  /* dims, combiner, may_drop_nan */ \
  X(Cumulative,   "cumulative",    Stored,      cumulative,    Number)  /* dims[0], combiner */           \
  X(Concat,       "concat",        Stored,      concat,        Any)                                       \
  /* The positions of the first shape.back() elements of each row, in rising order or, with dims=[1], falling. */ \
  /* NaN is the largest, and equal elements keep their order. */                                          \
  X(Order,        "order",         Stored,      order,         Native)                                    \
  X(Shard,        "shard",         Stored,      unary,         Any)     /* texts: mesh, dimensions */     \
  X(Copy,         "copy",          Stored,      unary,         Any)     /* forces dense storage */        \
  /* These give their operand `layout`. csrc/layout makes and verifies them. A stream has `streaming`. */ \
  X(ToLayout,     "to_layout",     Stored,      declared,      Any)                                       \
  X(ViewLayout,   "view_layout",   View,        declared,      Any)                                       \
  X(StreamLayout, "stream_layout", Stored,      declared,      Any)     /* combiner: if it reduces */     \
  /* What they are lowered to. The flat elements that hold the operand in `layout`, and the way back. */  \
  X(Raw,          "raw",           Stored,      declared,      Any)                                       \
  X(FromRaw,      "from_raw",      View,        declared,      Any)                                       \
  X(Pull,         "pull",          View,        unary,         Any)     /* each reader runs `streaming` */ \
  X(Dot,          "dot",           Stored,      dot,           Number)  /* [..., m, k] by [..., k, n] */  \
  /* A chosen kernel: the pure ATen op `name`, with `texts` as its arguments. Of its `number` results, those at */ \
  /* `dims` are converted to dtype and laid end to end. The recorder gives it only what it accepts. */    \
  X(Aten,         "aten",          Stored,      declared,      Any)                                       \
  X(UpdateSlice,  "update_slice",  Update,      update_slice,  Any)     /* x, update, starts; steps */    \
  /* update_slice, with a length for each of dims after the starts. Only that much is written. */         \
  X(UpdateWindow, "update_window", Update,      update_window, Any)                                       \
  /* x, updates, indices: gather's mirror. Applied in order by the combiner; `copy` replaces. */          \
  X(Scatter,      "scatter",       Update,      scatter,       Any)                                       \
  X(While,        "while",         Control,     declared,      Any)     /* carries, then captures */      \
  X(Cond,         "cond",          Control,     declared,      Any)     /* predicate, then captures */    \
  /* name, number: its version, texts: see CompositeText. */                                              \
  X(Composite,    "composite",     Control,     declared,      Any)                                       \
  X(Check,        "check",         Effect,      declared,      Any)     /* holds?, a detail to report */  \
  X(Call,         "call",          Effect,      declared,      Any)     /* runs on the host */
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
#define TX_INFO(op, name, kind, rule, domain) {name, OpKind::kind, Domain::domain},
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
