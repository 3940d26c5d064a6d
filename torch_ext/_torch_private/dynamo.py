"""What the back end of torch.compile needs of Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
ASSERTION = torch.ops.aten._assert_scalar.default  # how a graph checks what Dynamo assumed of a number


def is_wrapped_float(placeholder: Any) -> bool:
    """Returns whether this input of Dynamo's graph is a Python float, which Dynamo passes as a tensor."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False)) and (
        placeholder.meta["example_value"].dtype is torch.float64
    )


def traced_types(node: Any) -> list[tuple[torch.dtype, list[int | None]]]:
    """Returns of the tensors that a node gives. None stands for a size that is dynamic."""
    return [(x.dtype, [size if type(size) is int else None for size in x.shape]) for x in node.meta["example_value"]]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that autograd knows it as a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def never_traced(function: _Function) -> _Function:
    """Makes a call of it break Dynamo's graph. Unlike `torch.compiler.disable`, this does not import Dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def _asked_while_tracing(function: _Function) -> _Function:
    """Returns dynamo calls such a function, rather than tracing it, and takes the answer for a constant."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@_asked_while_tracing
def _serves_our_fullgraph() -> bool:
    return bool(_tracer().one_graph) and getattr(_tracer().output.compiler_fn, "_compiler_name", None) == "torch_ext"


def is_making_one_graph() -> bool:
    """Returns whether Dynamo is tracing this code for `torch.compile(backend="torch_ext", fullgraph=True)`."""
    return torch.compiler.is_dynamo_compiling() and _serves_our_fullgraph()


def as_subgraph(function: Callable[[], Any], mode: torch.overrides.TorchFunctionMode) -> Any:
    """Calls it under the mode. Dynamo makes one node of the call, and refuses one that changes Python state."""
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer

    def under_mode() -> Any:
        unchecked(lambda: torch._C._push_on_torch_function_stack(mode))
        result = function()
        unchecked(lambda: torch._C._pop_torch_function_stack())
        return result

    return torch.ops.higher_order.wrap(under_mode)


def is_subgraph_call(node: Any) -> bool:
    return node.target is torch.ops.higher_order.wrap


def generated_forward(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Returns the module's `forward`, generated now.

    At the first call a recording would take that for a change of state.
    """
    from torch.fx._lazy_graph_module import _LazyGraphModule

    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            part.recompile()
            _LazyGraphModule.force_recompile(part)
    return module.forward


def is_safe_to_record(module: torch.fx.GraphModule) -> bool:
    """Returns false for a graph that enters forward mode. It does so by calls that an error would leave open."""
    return not any("_jvp_" in str(node.target) or "dual_level" in str(node.target) for node in module.graph.nodes)


def names_of_sizes(node: torch.fx.Node) -> list[str | None]:
    """Returns the formula that Dynamo has for an input's value or for each of its sizes, where that is symbolic."""
    example = node.meta.get("example_value")
    sizes = example.shape if isinstance(example, torch.Tensor) and not example.is_nested else [example]
    return [str(x) if isinstance(x, torch.SymInt) and x.node.expr.free_symbols else None for x in sizes]
