"""Random functions of tensors whose sizes change from call to call, against eager torch at each size."""

import random
import warnings

import torch
import torch.nn.functional as F

import torch_ext as tx
from fuzzing.generated import program_in
from torch_ext._base.options import overridden

# On either side of each width of a vector, too.
SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130]

# a, b and c are tensors, d and e dimensions, k and j small ints, and n a size.
_TABLE = """
{a} + {b} | {a} * {b} - 1 | torch.where({a} > 0, {b}, {c}) | {a}.sin() | {a}.sum({d}) | {a}.sum({d}, keepdim=True)
{a}.amax({d}) | {a}.mean({d}) | {a}.mean() | {a}.softmax({d}) | {a}.cumsum({d}) | {a}.flip({d}) | {a}.roll({k}, {d})
{a}.transpose({d}, {e}) | {a}[{k}:] | {a}[:-{k}] | {a}[::{k}] | {a}[..., {j}::{k}] | {a}[{j}] | {a}[..., -{k}]
{a}[:{n}] | {a}[{n} // 2 :] | {a}[{n} - 1] | {a}[-{k}:] | {a}.reshape(-1) | {a}.reshape(-1, {k}) | {a}.flatten({d})
{a}.unsqueeze({d}) | {a}.squeeze() | {a}.contiguous() | {a}.clone() | {a}.reshape({n}, -1)
{a}[None].expand({n}, *{a}.shape) | {a}.expand_as({b}) | {a}.repeat({k}, 1) | {a}.diagonal({j})
torch.cat([{a}, {b}], {d}) | torch.stack([{a}, {b}], {d}) | {a}.chunk({k}, {d})[-1] | {a}.split({k}, {d})[0]
{a}.unfold({d}, {k}, 1) | {a} @ {b} | {a} @ {a}.mT | {a}.mT @ {b} | torch.outer({a}, {b}) | {a}.tril({j})
F.pad({a}, ({j}, {k})) | {a}.sort({d})[0] | {a} / ({n} + 1) | {a} * {n} | {a} + ({n} % 3)
{a} if {n} > {k} * 3 else -{a} | {a} if {n} % 2 else {a} * 2 | {a} if {n} == {n2} else {a} + 1
torch.arange({n}, dtype=torch.float64) | torch.ones({n}, {k}, dtype=torch.float64)
torch.eye({n}, dtype=torch.float64) | {a}[torch.arange({n}) // 2]
{a}.index_select({d}, {b}.flatten().argsort(stable=True)[:{k}] * 0) | {a}.logsumexp({d})
F.layer_norm({a}, {a}.shape[-1:]) | {a}.new_zeros({n}, 2).index_add(0, torch.arange({n}), {b})
{a}.var({d}, correction=0) | torch.stack([row * 2 + {b}.sum() for row in {a}])
sum(({a}[i] * i for i in range(len({a}))), {a}.sum(0)) | tx.scan(lambda c, x: (c * 0.5 + x, c), {a}[0], {a})[1]
tx.fori_loop(0, {n}, lambda i, c: c * 0.5 + {a}[:i].sum(), {b})
"""
_EXPRESSIONS = _TABLE.strip().replace("\n", " | ").split(" | ")
_STATEMENTS = [
    "{t} = {a}.clone()\n{t}[{k}:] += {t}[:-{k}].clone()",
    "{t} = {a} * 1\n{t}[..., 0] += {t}[..., -1] * 2",
    "{t} = {a} * 1\n{t}[::{k}] = {b}.sum()",
    "{t} = {a} * 1\nfor i in range(1, len({t})):\n    {t}[i] = {t}[i] + {t}[i - 1] * 0.5",
    "{t} = {a} * 1\nfor i in range(len({t})):\n    {t}[i + 1 :] = {t}[i + 1 :] - {t}[i] / 8",
    "{t} = {a}\nfor i in range({n}):\n    {t} = ({t} + {b}.mean()).tanh()",
    "{t} = {a}\nfor i in range(12):\n    {t} = {t} * 0.5 + {t}.roll(1, -1).cos()",
    "rows, h = [], 0\nfor row in {a}:\n    h = (h + row).sin()\n    rows.append(h)\n{t} = torch.stack(rows)",
    "rs = [{a}[0]]\nfor r in {a}:\n    if r.sum() > 0.1:\n        rs.append(r)\n{t} = torch.stack(rs).sum(0)",
    "{t} = torch.cat([{a}[i : i + {k}] * i for i in range(0, len({a}), {k})])",
    "{t} = {a}[0]\nfor p, q in zip({a}, reversed({a})):\n    {t} = {t} * 0.5 + p * q",
]


def inputs_of(seed, n, m):
    generator = torch.Generator().manual_seed(seed + n)
    x, y, z = (torch.randn(*shape, dtype=torch.float64, generator=generator) for shape in [(n, m), (m,), (n + 1, 3)])
    return [x.T.contiguous().T if seed % 3 == 0 else x, y, z[1:] if seed % 2 else z]


def function_of(source, seed):
    return program_in(source, f"<sized program {seed}>", {"torch": torch, "F": F, "tx": tx})


def _source(lines, results):
    body = "\n".join([*lines, f"return {', '.join(results)},"]).replace("\n", "\n    ")
    return f"def program(x, y, z, count):\n    {body}\n"


def source_of(seed):
    """Each line is kept if it runs at one size, and gives a small tensor."""
    rng, lines, tensors = random.Random(seed), [], ["x", "y", "z"]
    for _ in range(60):
        a, b, c = (rng.choice(tensors[-3:] if rng.random() < 0.5 else tensors) for _ in range(3))
        n, n2 = (rng.choice(["count", f"len({a})", f"{b}.shape[-1]", "x.size(0)", "len(y)"]) for _ in range(2))
        template = rng.choice(_STATEMENTS) if rng.random() < 0.15 else "{t} = " + rng.choice(_EXPRESSIONS)
        ints = {"d": rng.randint(-2, 1), "e": rng.randint(-1, 1), "k": rng.randint(1, 3), "j": rng.randint(0, 2)}
        line = template.format(t=f"t{len(lines)}", a=a, b=b, c=c, n=n, n2=n2, **ints)
        try:
            with tx.options(eager=True):
                (made,) = function_of(_source([*lines, line], [f"t{len(lines)}"]), seed)(*inputs_of(seed, 6, 10), 6)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if made.ndim <= 3 and 0 < made.numel() < 700:
            tensors.append(f"t{len(lines)}")
            lines.append(line)
        if len(lines) >= 2 + seed % 5:
            break
    return _source(lines, [f"{name} * 1" for name in tensors[3:]])


def _outcome(function, inputs, count, has_gradient):
    inputs = [x.clone().requires_grad_(has_gradient) if has_gradient else x for x in inputs]
    results = function(*inputs, count)
    total = sum(x.sin().sum() for x in results)
    if not total.requires_grad:
        return results
    return results, torch.autograd.grad(total, inputs, materialize_grads=True)


def _sync_through_errors():
    """A sync raises for one op. The next that fails would otherwise be taken for an error of a later call."""
    try:
        tx.sync()
    except tx.Error:
        _sync_through_errors()
        raise


def check(seed):
    """Returns "agreed" with the number of compiles, or raises."""
    rng, program = random.Random(seed), function_of(source := source_of(seed), seed)
    settings = rng.choice([{}, {}, {"checks_memory": True}, {"checks_memory": True}, {"backend": "xla"}])
    has_gradient, varies_both = rng.random() < 0.3, rng.random() < 0.5

    def on_device(*arguments):
        try:
            with torch.device(tx.device()):
                results = program(*(x.to(tx.device()) for x in arguments[:3]), arguments[3])
        finally:
            _sync_through_errors()
        return tuple(x.cpu() for x in results)

    is_on_device = rng.random() < 0.2 and "for " not in source
    ours = on_device if is_on_device else tx.compile(program, dynamic=rng.choice([None, True]))
    before = tx.metrics.counter("compiles")
    for n in [6, 11, *rng.sample(SIZES, 2 if settings.get("backend") else 6)]:
        inputs, count = inputs_of(seed, n, rng.choice(SIZES[:14]) if varies_both else 10), n - seed % 2
        with warnings.catch_warnings(action="ignore"):
            try:
                with tx.options(eager=True):
                    expected = _outcome(program, inputs, count, has_gradient)
            except (RuntimeError, IndexError, TypeError, ValueError):
                expected = None
            try:
                with overridden(**settings):
                    actual = _outcome(ours, inputs, count, has_gradient)
                assert expected is not None or is_on_device, "eager torch raises"
                if expected is not None:
                    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-7, equal_nan=True)
            except Exception as error:
                if expected is not None or isinstance(error, AssertionError):
                    error.add_note(f"at {[list(x.shape) for x in inputs]} with {settings}")
                    raise
    return f"agreed after {tx.metrics.counter('compiles') - before} compiles"
