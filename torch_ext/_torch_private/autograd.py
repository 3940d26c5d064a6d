"""torch's autograd graph, as something to read and to run one node at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

Node = Any
_autograd: Any = torch._C._autograd
next_sequence_number: Callable[[], int] = _autograd._get_sequence_nr
pop_saving_hooks: Callable[[], None] = _autograd._pop_saved_tensors_default_hooks
PROFILER_ENTRIES = torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_enter_new.default


def push_saving_hooks(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> bool:
    """Installs hooks for saved tensors. Returns False inside torch.func's transforms, which allow none."""
    is_allowed: bool = _autograd._saved_tensors_hooks_is_enabled()
    if is_allowed:
        _autograd._push_saved_tensors_default_hooks(pack, unpack)
    return is_allowed


def sequence_number(node: Node) -> int:
    """Returns a number that grows with the node's time of creation, within one thread."""
    return int(node._sequence_nr())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor whose history a write to this one changes."""
    base = tensor._base
    return tensor if base is None else base


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hooks_of(leaf: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Returns the leaf's hooks for a gradient, and those for once that has been accumulated."""
    return list((leaf._backward_hooks or {}).values()), list((leaf._post_accumulate_grad_hooks or {}).values())


def is_transformed(tensor: torch.Tensor) -> bool:
    """Returns whether it belongs to one of torch.func's transforms."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_python_node(node: Node) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def has_history_of_base(tensor: torch.Tensor) -> bool:
    """Returns whether its gradient goes to its base by torch's own views alone."""
    base, node = base_of(tensor), tensor.grad_fn
    while node is not None and node is not base.grad_fn and node.next_functions:
        if is_python_node(node):
            return False
        node = node.next_functions[0][0]
    return tensor is base or node is not None


def has_own_jvp(node: Node) -> bool:
    return is_python_node(node) and node._forward_cls.jvp is not torch.autograd.Function.jvp


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_about_missing_derivative(error: Exception) -> bool:
    return "derivative for" in str(error) or "once_differentiable" in str(error)


def is_module_hook(node: Node) -> bool:
    return getattr(node, "_forward_cls", None) is torch.nn.modules._functions.BackwardHookFunction


_KEEPING_ZEROS = frozenset(
    f"{name}Backward0"
    for name in [
        "Select",
        "Slice",
        "Index",
        "IndexSelect",
        "Gather",
        "Embedding",
        "View",
        "UnsafeView",
        "Squeeze",
        "Unsqueeze",
        "Transpose",
        "T",
        "Permute",
    ]
)


def keeps_zeros(node: Node) -> bool:
    """Returns whether the node only moves the elements of its gradient."""
    return type(node).__name__ in _KEEPING_ZEROS


def hooks_of_node(node: Node) -> list[list[Callable[..., Any]]]:
    """Returns the node's pre-hooks and its hooks. torch shows them only through the handle of one more."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        handle = register(print)
        hooks = handle.hooks_dict_ref()
        handle.remove()
        found.append(list(hooks.values()))
    return found


def forward_results(node: Node) -> Sequence[Any]:
    """Returns, for each forward result, the `shape`, `dtype` and `device` that its gradient must have."""
    results: Sequence[Any] = node._input_metadata
    return results


def run_node(node: Node, gradients: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """Returns one gradient for each of `node.next_functions`. Unlike the engine, it neither sums nor converts them."""
    result = node.apply(*gradients) if is_python_node(node) else node(*gradients)
    results = result if isinstance(result, tuple) else (result,)
    if not is_python_node(node):
        return results
    # A Function answers for each of its arguments, and has an edge for each that is a tensor.
    wanted = iter([result for result, is_needed in zip(results, node.needs_input_grad, strict=False) if is_needed])
    return [None if following is None else next(wanted) for following, _ in node.next_functions]


def is_engine_running() -> bool:
    """Returns whether autograd's engine is running. A node that is called then computes only what that run needs."""
    return torch._C._current_graph_task_id() != -1


def engine_keeps_graph() -> bool:
    return bool(_autograd._get_current_graph_task_keep_graph())


@contextlib.contextmanager
def replaying_views() -> Iterator[None]:
    """Makes autograd redo a view by its ops, as strides cannot say where `x[i]` lies."""
    with torch.autograd.grad_mode._force_original_view_tracking(True):
        yield
