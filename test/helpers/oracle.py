"""The plain Python loops that compiled ones must equal, and the comparison."""

import copy

import torch
from torch.utils._pytree import tree_flatten, tree_map


class Python:
    """The same four functions as torch_ext, written without it."""

    @staticmethod
    def fori_loop(lower, upper, body, carry):
        for i in range(lower, upper):
            carry = body(i, carry)
        return _unshared(carry)

    @staticmethod
    def while_loop(cond, body, carry):
        while cond(carry):
            carry = body(carry)
        return _unshared(carry)

    @staticmethod
    def scan(step, carry, xs, *, reverse=False):
        rows = range(len(tree_flatten(xs)[0][0]))
        ys = {}
        for row in reversed(rows) if reverse else rows:
            carry, ys[row] = step(carry, tree_map(lambda x: x[row], xs))

        def stack(*column):
            return None if column[0] is None else torch.stack([_as_tensor(y) for y in column])

        return _unshared(carry), tree_map(stack, *(ys[row] for row in rows))

    @staticmethod
    def cond(pred, on_true, on_false, *operands):
        return (on_true if pred else on_false)(*operands)


def _unshared(tree):
    """The results of a loop are copies, but one tensor that is returned twice, detached or not, stays one."""
    copies = []

    def copy_of(x):
        for other, made in copies:
            is_plain = type(x) is type(other) is torch.Tensor and not (x.requires_grad or other.requires_grad)
            if x is other or (is_plain and x.dtype is other.dtype and x.numel() and x.is_set_to(other)):
                return made
        copies.append((x, x.clone()))
        return copies[-1][1]

    return tree_map(lambda x: copy_of(x) if isinstance(x, torch.Tensor) else x, tree)


def _as_tensor(leaf):
    return (
        torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        if isinstance(leaf, int | float)
        else leaf
    )


def assert_same(actual, expected, tolerance=1e-5):
    """Equal structure, dtypes and shapes. Floats agree to `tolerance` of the tensor's largest finite value."""
    wanted, structure = tree_flatten(expected)
    for got, want in zip(structure.flatten_up_to(actual), wanted, strict=True):
        if not isinstance(want, torch.Tensor | int | float):
            assert got is None if want is None else got == want, f"{got} is not {want}"
            continue
        got, want = _as_tensor(got).detach().cpu(), _as_tensor(want).detach()
        if want.is_floating_point() or want.is_complex():
            finite = want[want.isfinite()].abs()
            scale = max(float(finite.max()), 1e-30) if finite.numel() else 1.0
            torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale, equal_nan=True)
        else:
            torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_agrees(run, program, *arguments, tolerance=1e-5):
    """`run(program, *arguments)` gives what `program(Python, *arguments)` does, and writes what that writes."""
    theirs, ours = copy.deepcopy(arguments), copy.deepcopy(arguments)
    expected = program(Python, *theirs)
    actual = run(program, *ours)
    assert_same(actual, expected, tolerance)
    assert_same(ours, theirs, tolerance)
    return actual
