"""Everything that converted code calls, by the names that the rewriters use."""

from collections.abc import Callable
from typing import Any

from torch_ext._staging import access, branches, calls, exceptions, loops, operators, reductions, texts
from torch_ext._staging import builtins as builtins
from torch_ext._staging import numbers as numbers
from torch_ext._staging import progress as progress
from torch_ext._staging import torch_calls as torch_calls
from torch_ext._staging.calls import callee
from torch_ext._staging.session import REFUSALS
from torch_ext._staging.values import DEAD

__all__ = ["callee"]


def assign(variable: Any, value: Any) -> Any:
    """Does `name := value`, given `lambda: name`."""
    if variable.__closure__:
        variable.__closure__[0].cell_contents = value
    else:
        variable.__globals__[variable.__code__.co_names[0]] = value
    return value


def for_(iterable: Any, body: Callable[[Any], Any], site: Any) -> None:
    is_users = calls.special_method(iterable, "__iter__") and not hasattr(type(iterable), "__next__")
    loops.for_(reductions.unpacked(iterable) if is_users else iterable, body, site)


_BY_MODULE = {
    access: "attribute Attributes item Items item_to_update update_item",
    branches: "truth not_",
    exceptions: "manager raised assert_ handling raise_if_unbound",
    loops: "while_ end_loop loop_else unless_jumped",
    operators: "binary unary and_ or_ compare",
    reductions: "each collect reduce unpacked spliced any_of",
    texts: "text field text_method",
}
vars(calls.RUNTIME).update(
    {name: getattr(module, name) for module, names in _BY_MODULE.items() for name in names.split()},
    callee=callee,
    assign=assign,
    for_=for_,
    if_=branches.branch,
    choose=branches.branch,
    slice=slice,
    no_value=lambda: DEAD,
    REFUSALS=REFUSALS,
    NameError=NameError,
    BaseException=BaseException,
)
