"""Random programs over all dtypes whose results are exact, so that any difference is a fault.

A program is Python source. Each statement is tried on example tensors, and dropped if torch refuses it.
"""

import math
import random
import warnings
from typing import NamedTuple

import torch

from fuzzing import templates

_SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 70)
_DTYPES = ["torch.float32"] * 5 + ["torch.float64", "torch.int64"] * 2
_DTYPES += ["torch.int32", "torch.int16", "torch.int8", "torch.uint8", "torch.bool", "torch.float16", "torch.bfloat16"]
_SCALARS = ("0", "1", "-1", "0.0", "1.0", "-1.0", "True", "2", "-3.0", "s0", "s1", "s2", "s2")
# Large enough for threads, split reductions and other storage orders.
_LARGE_SHAPES = ((301, 333), (2048, 64), (1000, 99), (9000, 3), (100_003,), (5, 40, 257))
# Whole vectors, and few enough to stay in registers.
_VECTOR_SHAPES = ((4,), (8,), (16,), (2, 2), (2, 4), (2, 8), (3, 4), (4, 2), (4, 4), (2, 16), (4, 8), (2, 2, 4))
_QUADRATIC = ("None, :]", "diag_embed", ".mT + ", "dtype).mT")
_MAX_DEPTH = 3


def tame(x):
    if x.dtype is torch.bool:
        return x.clone()
    return torch.where(x.isinf(), x, x.clamp(-8 if x.is_signed() else 0, 8))


def convert(x, dtype):
    """Leaves out the conversions whose result C++ does not define."""
    if x.is_floating_point() and not dtype.is_floating_point:
        x = x.nan_to_num(1, 2, 3)
    return (x.abs() if x.is_signed() and not dtype.is_signed else x).to(dtype, copy=True)


def positions(x, size):
    return convert(x, torch.int64) % size


def fit(x, like):
    """A tensor with the shape and dtype of `like`, from the elements of `x`."""
    if x.numel() == 0:
        return torch.ones_like(like)
    chosen = torch.arange(like.numel(), device=x.device) % x.numel()
    return convert(x.flatten()[chosen].view(like.shape), like.dtype)


class NoLayouts:
    """What the layout ops mean for values."""

    Layout = dict
    view_layout = staticmethod(lambda x, layout: x)
    to_layout = stream_layout = staticmethod(lambda x, layout: x.clone())
    empty = staticmethod(lambda shape, dtype, layout: None)


NAMES = {"torch": torch, "F": torch.nn.functional, "tame": tame, "convert": convert, "positions": positions, "fit": fit}


class Program(NamedTuple):
    """`source` defines `inputs(*bases)`, which takes views, and `program(cf, layouts, *inputs)`."""

    source: str
    runs: list[list]  # the bases of each: tensors, then three scalars


class _Variable(NamedTuple):
    name: str
    is_small: bool = True
    is_writable: bool = True


class _Writer:
    def __init__(self, rng, max_elements):
        self.max_elements = max_elements
        self.rng, self.lines, self.count = rng, [], 0
        self.examples = {**NAMES, "layouts": NoLayouts, "s0": 1, "s1": 1.0, "s2": torch.tensor(1.0)}

    def fresh(self, prefix="v"):
        self.count += 1
        return f"{prefix}{self.count}"

    def add(self, depth, line):
        self.lines.append("    " * (depth + 1) + line)

    def define(self, example, **facts):
        variable = _Variable(self.fresh(), **facts)
        self.examples[variable.name] = example
        return variable

    def pick(self, pool):
        """Most often a recent one, so that statements form chains."""
        return pool[-1 - int(self.rng.expovariate(0.35)) % len(pool)]

    @staticmethod
    def small(variable):
        return variable.name if variable.is_small else f"tame({variable.name})"

    def like(self, pool, model):
        """An expression with the shape and dtype of this example."""
        kinds = {v: (self.examples[v.name].shape, self.examples[v.name].dtype) for v in pool}
        same = [v for v in pool if kinds[v] == (self.examples[model].shape, self.examples[model].dtype)]
        if same and self.rng.random() < 0.6:
            chosen = self.pick(same)
            is_as_it_is = chosen.is_writable and self.rng.random() < 0.6
            return self.small(chosen) if is_as_it_is else f"tame({chosen.name})"
        return f"fit({self.small(self.pick(pool))}, {model})"

    def in_layout(self, operand, rank):
        rng = self.rng
        tile = rng.choice([None, (2, 2), (4, 16), (32, 32)])
        order = tuple(rng.sample(range(rank), rank)) if rank > 1 and rng.random() < 0.4 else None
        grid, pad = (rng.randint(1, 3), rng.randint(1, 2)), rng.choice(["zero", "one", "inf", "neginf", "undef"])
        layout = f"layouts.Layout(grid={grid}, tile={tile}, permute={order}, pad={pad!r})"
        if rng.random() < 0.75:
            return f"layouts.{rng.choice(['to_layout', 'view_layout'])}({operand}, {layout})"
        shape = (*[1] * (rank - 2), rng.choice([2, 8]), rng.choice([3, 16]))[-max(rank, 1) :]
        return f"layouts.stream_layout({operand}, layouts.empty({shape}, {operand}.dtype, layouts.Layout(memory='l1')))"

    def statement(self, pool, indices, depth):
        rng, x = self.rng, self.pick(pool)
        example = self.examples[x.name]
        kinds = {"SMALL": 6, "LARGE": 7, "VIEWS": 3, "REPEATING_VIEWS": 0.5, "WRITES": 3 * x.is_writable}
        if indices:
            kinds |= {"BY_INDEX": 3, "VIEWS_BY_INDEX": 1, "WRITES_BY_INDEX": 2 * x.is_writable}
        (kind,) = rng.choices(list(kinds), list(kinds.values()))
        is_view, is_write = "VIEWS" in kind, "WRITES" in kind
        peers = [v for v in pool if self.examples[v.name].shape == example.shape]
        dim = rng.randrange(max(example.ndim, 1))
        fields = {
            "x": x.name if is_view or is_write else self.small(x),
            "y": self.small(self.pick(peers)),
            "z": self.small(rng.choice(peers)),
            "w": self.small(self.pick(pool)),
            "s": rng.choice(_SCALARS),
            "i": rng.choice(indices or [""]),
            "d": dim,
            "n": example.shape[dim] if example.ndim else 1,
            "k": rng.choice([0, 1, 1, 2, 3]),
            "t": rng.choice(_DTYPES),
        }
        # Outside a loop a layout op would move its operand to the device.
        has_layout = depth and not (is_view or is_write) and example.numel() and example.ndim and rng.random() < 0.1
        if has_layout:
            fields["x"] = self.in_layout(fields["x"], example.ndim)
        text = rng.choice(getattr(templates, kind)).format(**fields)
        if example.numel() > 6000 and any(mark in text for mark in _QUADRATIC):
            return
        try:
            result = exec(text, self.examples) if is_write else eval(text, self.examples)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return
        if is_write:
            self.add(depth, text)
        elif result.numel() <= self.max_elements and result.ndim <= 5:
            is_writable = kind != "REPEATING_VIEWS" and (x.is_writable or not is_view)
            is_small = x.is_small if is_view else kind == "SMALL"
            pool.append(self.define(result, is_small=is_small, is_writable=is_writable))
            self.add(depth, f"{pool[-1].name} = {text}")

    def block(self, pool, indices, depth):
        for _ in range(self.rng.randint(2, 9 - 2 * depth) if depth else self.rng.randint(0, 3)):
            if depth and depth < _MAX_DEPTH and self.rng.random() < 0.1:
                self.control(pool, indices, depth)
            else:
                self.statement(pool, indices, depth)

    def function(self, heading, carried, pool, indices, depth, extra=()):
        """Writes a body up to its `return`. Gives its new carry, and a further value."""
        carry = [self.define(self.examples[model].clone()) for model in carried]
        self.add(depth, heading)
        self.add(depth + 1, f"{', '.join(v.name for v in carry)}, = carry")
        inner = [*pool, *extra, *carry]
        self.block(inner, indices, depth + 1)
        return f"({', '.join(self.like(inner, v.name) for v in carry)},)", self.pick(inner)

    def control(self, pool, indices, depth):
        rng, name, index = self.rng, self.fresh("body"), self.fresh("i")
        self.examples[index] = 1
        chosen = [self.pick(pool) for _ in range(rng.randint(1, 3))]
        carried = [v.name for v in chosen]
        is_shared = [v.is_small and v.is_writable and rng.random() < 0.15 for v in chosen]
        init = "".join(f"{x}, " if shared else f"tame({x}), " for x, shared in zip(carried, is_shared, strict=True))
        results = [self.define(self.examples[model].clone()) for model in carried]
        targets = "".join(f"{v.name}, " for v in results)
        steps = rng.choice(["0", "1", "2", "3", "3", "4", *(f"{i} % 3" for i in indices)])
        kind, rows = rng.choice(["fori", "fori", "while", "scan", "cond"]), self.pick(pool)
        if kind == "while":
            heading = f"def {name}(state):\n{'    ' * (depth + 2)}{index}, carry = state"
            returned, _ = self.function(heading, carried, pool, [*indices, index], depth)
            self.add(depth + 1, f"return {index} + 1, {returned}")
            self.add(depth, f"_, ({targets}) = cf.while_loop(lambda state: state[0] < {steps}, {name}, (0, ({init})))")
        elif kind == "cond":
            for side in "ab":
                returned, _ = self.function(f"def {name}{side}(carry):", carried, pool, indices, depth)
                self.add(depth + 1, f"return {returned}")
            test = rng.choice([f"({self.small(rows)} > 0).sum() % 2 == 0", *(f"{i} % 2 == 1" for i in indices)])
            self.add(depth, f"{targets}= cf.cond({test}, {name}a, {name}b, ({init}))")
        elif kind == "scan" and self.examples[rows.name].shape[:1] not in ((), (0,)):
            row = self.define(self.examples[rows.name][0].clone(), is_writable=False)
            returned, y = self.function(f"def {name}(carry, {row.name}):", carried, pool, indices, depth, [row])
            self.add(depth + 1, f"return {returned}, tame({y.name})")
            results.append(self.define(torch.stack([self.examples[y.name]] * len(self.examples[rows.name][:3]))))
            arguments = f"{name}, ({init}), tame({rows.name})[:3], reverse={rng.random() < 0.3}"
            self.add(depth, f"({targets}), {results[-1].name} = cf.scan({arguments})")
        else:
            returned, _ = self.function(f"def {name}({index}, carry):", carried, pool, [*indices, index], depth)
            self.add(depth + 1, f"return {returned}")
            self.add(depth, f"{targets}= cf.fori_loop({rng.choice([0, 0, 0, 1])}, {steps}, {name}, ({init}))")
        pool += results


def _random_base(shape, dtype, has_specials, generator):
    values = torch.randint(-8 if dtype.is_signed else 0, 2 if dtype is torch.bool else 9, shape, generator=generator)
    values = values.to(dtype)
    for special in (math.nan, math.inf, -math.inf) if has_specials and dtype.is_floating_point else ():
        values[torch.rand(shape, generator=generator) < 0.5 / (values.numel() + 2)] = special
    return values


def _strided_input(rng, name, shape):
    """The shape of a base, and the view of it that has this shape."""
    kind = rng.random() if shape else 1
    if kind < 0.2:
        return shape[::-1], f"{name}.permute({list(range(len(shape)))[::-1]})"
    if kind < 0.3:
        return (*shape[:-1], 2 * shape[-1] + 1), f"{name}[..., 1::2]"
    if kind < 0.4:
        return (shape[0] + 2, *shape[1:]), f"{name}[1:-1]"
    return shape, name


def exact_program(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    has_specials = rng.random() < 0.4
    common = tuple(rng.choice(_SIZES[: 15 if rank < 2 else 8]) for rank in range(rng.choice([1, 2, 2, 2, 3])))
    common = rng.choices([common, rng.choice(_VECTOR_SHAPES), rng.choice(_LARGE_SHAPES)], [69, 25, 6])[0]
    writer = _Writer(rng, max(6000, 2 * math.prod(common)))
    kinds, views, pool = [], [], []
    for k in range(rng.randint(2, 4)):
        shape = common if rng.random() < 0.75 else common[rng.randint(1, len(common)) :]
        (stored, view), dtype = _strided_input(rng, f"b{k}", shape), eval(rng.choice(_DTYPES))
        kinds.append((stored, dtype))
        views.append(view)
        pool.append(writer.define(eval(view, {f"b{k}": torch.ones(stored, dtype=dtype)})))
    bases, arguments = "".join(f"b{k}, " for k in range(len(pool))), "".join(f"{v.name}, " for v in pool)
    with warnings.catch_warnings(action="ignore"):
        for _ in range(rng.choice([1, 1, 1, 2])):
            writer.block(pool, [], 0)
            writer.control(pool, [], 0)
    lines = [
        f"def inputs({bases}*scalars):",
        f"    return {', '.join(views)}, *scalars",
        f"def program(cf, layouts, {arguments}s0, s1, s2):",
        *writer.lines,
        f"    return [{', '.join(f'{v.name}.clone()' for v in pool[len(views) :])}]",
    ]

    def run():
        tensors = [_random_base(shape, dtype, has_specials, generator) for shape, dtype in kinds]
        whole, real, held = (rng.choice([0, 1, -1, 2]) for _ in range(3))
        return [*tensors, whole, float(real), torch.tensor(float(held))]

    return Program("\n".join(lines), [run(), run()])
