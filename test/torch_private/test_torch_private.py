"""What torch_ext assumes of torch's private API."""

import collections
import re
from pathlib import Path

import pytest
import torch

from torch_ext import _torch_private as private
from torch_ext._torch_private import patches

aten = torch.ops.aten


def test_no_other_module_uses_it():
    pattern = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _[a-z]")
    files = [path for path in Path(private.__file__).parent.rglob("*.py") if "_torch_private" not in str(path)]
    lines = [line for path in files for line in path.read_text().splitlines() if "torch_ext" not in line]
    assert [line for line in lines if pattern.search(line)] == []


def test_schemas():
    assert private.schema_of(aten.add_.Tensor).written == ("self",)
    assert (
        private.schema_of(aten.max.dim_max).outs
        == private.schema_of(aten.max.dim_max).returned
        == ("max", "max_values")
    )
    assert private.schema_of(aten.sum.dim_IntList).integers >= {"dim"}
    assert private.schema_of(aten.clamp.Tensor).tensors == ("self", "min", "max")
    assert private.schema_of(aten.equal.default).returns_python_values
    assert private.schema_of(aten.split.Tensor).is_view


def test_composites_and_decompositions():
    assert private.is_composite(aten.linear.default)
    assert not private.is_composite(aten.mm.default)
    assert private.decomposition_of(aten.hardswish.default, core_only=True)
    assert private.decomposition_of(aten.native_batch_norm.default, core_only=False)


class Hollow(torch.Tensor):
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten._local_scalar_dense.default:
            return private.SymbolicNumber("the number", float).wrapped()
        raise LookupError(kwargs)


def test_wrapper_subclasses_have_geometry_and_no_memory():
    tensor = private.wrapper_subclass(Hollow, torch.int8, (1 << 40, 2), (1, 1 << 40), 3, torch.device("cpu"))
    assert (tensor.stride(), tensor.storage_offset(), private.has_own_dispatch(tensor)) == ((1, 1 << 40), 3, True)
    assert not private.has_own_dispatch(torch.nn.Parameter(torch.ones(1)))


def test_a_symbolic_number_reaches_the_next_op():
    scalar = private.wrapper_subclass(Hollow, torch.float64, (), (), 0, torch.device("cpu"))
    with pytest.raises(LookupError) as caught:
        torch.add(scalar, scalar, alpha=scalar)
    assert caught.value.args[0]["alpha"].node.number == "the number"


def test_plain_torch_hides_modes():
    class Refusing(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError

    with Refusing(), private.plain_torch():
        assert torch.ones(2).sum().item() == 2


def test_flatten_call_agrees_with_pytrees():
    call = (1, [2.0, {"b": None, "a": collections.namedtuple("Pair", "x y")(3, "s")}]), {"k": (4,)}
    assert private.flatten_call(*call)[0] == private.tree_flatten(call)[0]
    assert private.leaf_paths({"h": [1]}) == ['["h"][0]']


def test_modes():
    plain = private.mode_signature()
    with torch.autocast("cpu"):
        assert private.mode_signature() != plain
    with torch.autograd.forward_ad.dual_level():
        assert private.is_forward_ad_active()
    with private.without_onednn():
        assert not torch.backends.mkldnn.enabled
    assert torch.backends.mkldnn.enabled


def test_compilation_is_announced_until_the_last_recording_ends():
    with patches.reporting_compilation():
        with patches.reporting_compilation():
            assert torch.compiler.is_compiling()
        assert torch.compiler.is_compiling()
    assert not torch.compiler.is_compiling()
