"""Every use of torch's private Python API. test_torch_private.py checks what is assumed of each."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch
import torch._decomp
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

from torch_ext._base.errors import ArgumentError
from torch_ext._base.versions import require_version

# Before any private name is looked up, which an old torch may lack.
require_version("torch", torch.__version__)

OpOverload = torch._ops.OpOverload
OP_TYPES = (OpOverload, torch._ops.OpOverloadPacket)
TreeSpec = _pytree.TreeSpec
tree_unflatten = _pytree.tree_unflatten
is_leaf = _pytree.tree_is_leaf
no_torch_function: Any = torch._C._disabled_torch_function_impl

_T = TypeVar("_T", bound=torch.Tensor)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _refusing_cycles(function: _Function) -> _Function:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RecursionError:
            raise ArgumentError.at("A container holds itself, or is nested too deeply to be flattened") from None

    return cast(_Function, checked)


tree_flatten = _refusing_cycles(_pytree.tree_flatten)
tree_leaves = _refusing_cycles(_pytree.tree_leaves)
tree_map = _refusing_cycles(_pytree.tree_map)


def is_about_missing_memory(error: Exception) -> bool:
    """Returns whether a C++ function has asked a tensor subclass for its data."""
    return "its data is not allocated yet" in str(error) or "Cannot access data pointer" in str(error)


def leaf_paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """Returns for each leaf, the text that indexes it, such as `["h"][0]`."""
    try:
        return [_pytree.keystr(path).replace("'", '"') for path, _ in _pytree.tree_flatten_with_path(tree, is_leaf)[0]]
    except ValueError:  # a container that was registered without names for its children
        return [f"<leaf {k}>" for k in range(len(tree_leaves(tree, is_leaf)))]


def hidden_from_dynamo(function: _Function) -> _Function:
    """Makes Dynamo skip the function's frames.

    Dynamo watches all Python that runs inside torch.compile and torch.cond, kernels and modes too.

    Unlike `torch.compiler.disable`, this does not import it.
    """
    frames: Any = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return function


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first op imports Dynamo, which takes a second.
        return False


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Runs torch with no Python mode or subclass in the way."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class OnlyKernels:
    """Runs torch with no mode, subclass, gradient or autocast. A class, as a fallback enters it at every step."""

    def __enter__(self) -> None:
        self._guards = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableAutocast()
        self._had_gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *_: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)
        torch._C._set_grad_enabled(self._had_gradients)


def wrapper_subclass(
    cls: type[_T], dtype: torch.dtype, sizes: Sequence[int], strides: Sequence[int], offset: int, device: torch.device
) -> _T:
    """Returns a tensor of a subclass that has these properties and no memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, sizes, strides=strides, storage_offset=offset, dtype=dtype, device=device
    )


def dtype_settings() -> Hashable:
    """Returns torch's own settings that change the dtypes of results."""
    if not torch._C._is_any_autocast_enabled():
        return torch.get_default_dtype()
    devices = "cpu", torch._C._get_privateuse1_backend_name()
    return torch.get_default_dtype(), *(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in devices)


def mode_signature() -> Hashable:
    """Returns those of torch's settings that change dtypes, or which ops some code dispatches."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), dtype_settings()


@_refusing_cycles
def _structure_key(tree: Any, leaves: list[Any]) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind, *[_structure_key(item, leaves) for item in tree]
    if kind is dict:
        return kind, tuple(tree), *[_structure_key(item, leaves) for item in tree.values()]
    if isinstance(tree, torch.Tensor | float | int) or is_leaf(tree):
        leaves.append(tree)
        return None
    inner, structure = tree_flatten(tree)
    leaves.extend(inner)
    return kind, repr(structure)


_PLAIN_LEAVES = frozenset((torch.Tensor, torch.nn.Parameter, float, int))


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Hashable]:
    """Returns the leaves that `tree_flatten((args, kwargs))` gives, with a key for their structure that is quick to
    hash.
    """
    if not kwargs and _PLAIN_LEAVES.issuperset(map(type, args)):
        return list(args), None
    leaves: list[Any] = []
    return leaves, (_structure_key(args, leaves), _structure_key(kwargs, leaves) if kwargs else None)


class Schema(NamedTuple):
    name: str  # "add_", or with its namespace outside aten: "prims::add"
    overload: str
    parameters: tuple[str, ...]
    tensors: tuple[str, ...]  # the parameters that are one tensor
    integers: frozenset[str]  # the parameters that are sizes, dimensions and the like
    written: tuple[str, ...]  # the parameters that it changes
    outs: tuple[str, ...]  # those of them that are keywords, such as `out`
    returned: tuple[str | None, ...]  # for each result, the written parameter that it is
    returns_python_values: bool
    is_view: bool

    def results_among(self, named: dict[str, Any]) -> Any:
        """Returns what an op that returns the arguments which it writes returns."""
        results = tuple(named[name] for name in self.returned if name)
        return results if len(results) > 1 else results[0]


@functools.cache
def schema_of(op: OpOverload) -> Schema:
    schema = op._schema
    written = [a for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]

    def written_as(result: Any) -> str | None:
        aliases = result.alias_info.before_set if result.alias_info else None
        return next((a.name for a in written if a.alias_info and a.alias_info.before_set == aliases), None)

    return Schema(
        name=schema.name.removeprefix("aten::"),
        overload=schema.overload_name,
        parameters=tuple(a.name for a in schema.arguments),
        tensors=tuple(a.name for a in schema.arguments if str(a.type) in ("Tensor", "Optional[Tensor]")),
        integers=frozenset(a.name for a in schema.arguments if "int" in str(a.type)),
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.kwarg_only),
        returned=tuple(map(written_as, schema.returns)),
        returns_python_values=any("Tensor" not in str(result.type) for result in schema.returns),
        is_view=op.is_view,
    )


@functools.cache
def declared_types(op: OpOverload) -> tuple[list[tuple[str, str, Any]], list[str]]:
    """Returns the name, type and default of each parameter, and the type of each result."""
    parameters = [(a.name, str(a.real_type), a.default_value) for a in op._schema.arguments]
    return parameters, [str(result.type) for result in op._schema.returns]


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Returns the dense tensors that hold a COO, CSR or CSC tensor: its indices, and last its values."""
    with plain_torch():
        tensor = tensor.detach()
        if tensor.is_sparse:
            return [tensor._indices(), tensor._values()]
        if tensor.layout is torch.sparse_csr:
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def is_scripted_only_in_tracing(function: Callable[..., Any]) -> bool:
    """Returns whether it is the wrapper of `torch.jit.script_if_tracing`, which otherwise only passes a call on."""
    return "__script_if_tracing_wrapper" in vars(function)


_MATMUL_NEEDS_INTS = torch.__version__ < "2.13"


def symbolic_matmul() -> contextlib.AbstractContextManager[Any]:
    """Inside it `matmul` takes symbolic sizes. Before torch 2.13 only its form in Python does."""
    return torch._C._EnablePythonDispatcher() if _MATMUL_NEEDS_INTS else contextlib.nullcontext()


def is_composite(op: OpOverload) -> bool:
    """Returns whether torch itself defines the op by other ops, which `op.decompose` calls."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


_core_decompositions = functools.cache(torch._decomp._core_aten_decompositions_post_autograd)


def aten_op(name: str) -> OpOverload:
    """Returns the overload that is named "max.other", or "max." for the default one."""
    packet, _, overload = name.partition(".")
    op: OpOverload = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op


def foreach_functions(name: str) -> list[Callable[..., Any]]:
    """Returns each spelling of `_foreach_{name}`, if this version of torch has it."""
    packet = getattr(torch.ops.aten, f"_foreach_{name}", None)
    if packet is None:
        return []
    overloads = (getattr(packet, overload) for overload in packet.overloads())
    return [getattr(torch, f"_foreach_{name}"), packet, *(op for op in overloads if not schema_of(op).outs)]


def decomposition_of(op: OpOverload, *, core_only: bool) -> Callable[..., Any] | None:
    return (_core_decompositions() if core_only else torch._decomp.decomposition_table).get(op)


class Inspectable(Protocol):
    def python_value(self) -> Any: ...


class SymbolicNumber:
    """Takes a recorded number through torch's C++, which accepts a SymInt or SymFloat for any Scalar.

    It arrives at the next op as `argument.node`. If C++ computes with it on the way, it asks for the value.
    """

    def __init__(self, number: Inspectable, kind: type) -> None:
        self.number = number
        self._kind = kind

    def wrapped(self) -> Any:
        return {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[self._kind](self)

    def is_int(self) -> bool:
        return self._kind is int

    def is_float(self) -> bool:
        return self._kind is float

    def is_bool(self) -> bool:
        return self._kind is bool

    def is_nested_int(self) -> bool:
        return False

    is_constant = is_nested_int

    def maybe_as_int(self) -> None:
        return None

    nested_int = maybe_as_int

    def clone(self) -> "SymbolicNumber":
        return self

    def str(self) -> Any:
        return "<recorded number>"

    _graph_repr = str

    def guard_int(self, *_where: object) -> Any:
        return self.number.python_value()

    guard_float = guard_bool = int_ = bool_ = guard_int

    def __getattr__(self, name: Any) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ValueNeededError(self.number)


class ValueNeededError(Exception):
    """torch's C++ tried to compute with a recorded number. The caller can try again with its value."""

    def __init__(self, number: Inspectable) -> None:
        self.number = number


SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Returns whether its meaning is not just its memory: a subclass with __torch_dispatch__, or a vmap wrapper."""
    keys = torch._C._dispatch_keys(tensor)
    return keys.has(torch._C.DispatchKey.Python) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_forward_ad_active() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def custom_device_name() -> str | None:
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def higher_order_op(name: str) -> Any:
    """Returns one of torch's higher-order operators, such as "while_loop"."""
    return getattr(torch.ops.higher_order, name)


def is_higher_order_op(function: object) -> bool:
    """Not that by which torch's own transforms call a Function, which only dispatches further."""
    return isinstance(function, torch._ops.HigherOrderOperator) and function.name() != "custom_function_call"


def foreign_mode() -> str | None:
    """Returns the name of a tracer, a mode or a transform of torch's that must see each op, if one is active."""
    if _count_dispatch_modes() or _pre_dispatch_is_on(_PRE_DISPATCH):
        return "a dispatch mode"
    if _is_jit_tracing():
        return "torch.jit.trace"
    if _are_transforms_active():
        return "a transform of torch.func"
    # The mode that `torch.device(...)` pushes only fills in arguments, and recording honours it.
    modes = torch.overrides._get_current_function_mode_stack() if _count_function_modes() else ()
    return next((type(mode).__name__ for mode in modes if not isinstance(mode, DeviceContext)), None)


_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_pre_dispatch_is_on = torch._C._dispatch_tls_is_dispatch_key_included
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_count_function_modes = torch._C._len_torch_function_stack
_is_jit_tracing = torch._C._is_tracing
_are_transforms_active = torch._C._are_functorch_transforms_active


# The functions whose results `mode_signature` is made of, while autocast is off.
SETTINGS = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype)


def guard_against_modes(guards: Any) -> None:
    """Adds guards that fail under autocast, forward-mode AD, and any mode or tracer."""
    for count in (_count_dispatch_modes, _count_function_modes):
        guards.add_result(count, 0)
    pre_dispatch = functools.partial(_pre_dispatch_is_on, _PRE_DISPATCH)
    for test in (pre_dispatch, _is_jit_tracing, _are_transforms_active, torch._C._is_any_autocast_enabled):
        guards.add_result(test, False)
    guards.add_item(vars(torch.autograd.forward_ad), "_current_level", -1)


def has_own_torch_function(cls: Any) -> bool:
    return cls is not torch.Tensor and cls.__torch_function__ is not no_torch_function


@contextlib.contextmanager
def restoring_transforms() -> Iterator[None]:
    """Leaves the levels of torch.func and of forward-mode AD that failed code has entered and not left."""
    functorch: Any = torch._C._functorch
    depth, level = functorch.get_dynamic_layer_stack_depth(), torch.autograd.forward_ad._current_level
    try:
        yield
    except BaseException:
        while torch.autograd.forward_ad._current_level > level:
            torch.autograd.forward_ad.exit_dual_level()
        functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        raise
