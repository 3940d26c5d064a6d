"""The statements of which exact programs are made.

x, y and z are tensors with one shape, w is any tensor, s is a scalar, i is a loop's variable, d is a dimension of x,
n is its size, k is a small int and t is a dtype. All operands hold whole numbers of at most 8, NaN or infinities, so
no order of summation and no fused multiply-add can change a result.
"""

# Their elements are as small as their operands'.
SMALL = [
    "{x}.clone()", "{x}.abs()", "{x}.relu()", "{x}.sign()", "{x}.flip({d})", "{x}.roll({k}, {d})", "{x}.tril({k})",
    "{x}.triu()", "{x}.nan_to_num(1, 2, -3)", "{x}.isnan()", "{x}.isinf() | ({y} > 0)", "{x} < {y}", "{x} == {s}",
    "{x} >= {s}", "{x} != {y}", "{x}.logical_xor({y})", "{x}.logical_not()", "{x}.maximum({y})", "{x}.minimum({y})",
    "torch.fmax({x}, {y})", "{x}.clamp(-1, 1)", "{x}.clamp(min={y})", "torch.where({x} > {y}, {y}, {z})",
    "torch.where({x}.bool(), {y}, {s})", "{x}.masked_fill({y} < 0, {k})", "{x} * ({y} > 0)", "{x} & {y}",
    "{x}.amax({d})", "{x}.amin({d}, keepdim=True)", "{x}.max()", "{x}.any({d})", "{x}.all()", "{x}.min({d}).values",
    "{x}.cummax({d}).values", "{x}.sort({d}).values", "{x}.topk(min(2, {n}), {d}).values", "convert({x}, {t})",
    "convert({x}, {t})", "torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}, {z}], {d})", "torch.zeros_like({x})",
    "torch.full_like({x}, {k})", "{x}.repeat_interleave(2, {d})", "F.pad({x}, ({k}, 1), value=1)", "{x}.diag_embed()",
    "{x}.gather({d}, positions({y}, {n}))", "{x}.index_select({d}, positions({w}, {n}).flatten()[:9])",
    "{x}[positions({w}, len({x})).flatten()[:5] - len({x})]", "{x}.scatter({d}, positions({y}, {n}), 1)",
    "{x}.scatter_reduce({d}, positions({y}, {n}), {x}.flip({d}), 'amax')", "fit({w}, {x})", "({x} / 2).round()",
    "({x} * 0.5).floor()", "({x} / 4).ceil()", "{x} % 3", "{x}.fmod(-3)", "{x}.div(-2, rounding_mode='trunc')",
    "{x} // ({y}.abs() + 1)", "{x} % ({y}.abs() + 1)", "{x} * 1", "{x} + 0", "{x} * 0", "{x} / 1", "{x} ** 1",
    "{x} ** 0", "{x}.reshape(-1).clone()", "{x}.transpose(0, -1).contiguous()", "torch.cat([{x}, {y}, {y}], -1)",
    "torch.cat([{x}, {y}], -1).chunk(2, 0)[0].flatten()", "{x}.tile(2)", "torch.cat({x}.chunk(2, {d})[::-1], {d})",
]  # fmt: skip
LARGE = [
    "{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {y} + {z}", "{x} - {y} * {z}", "-{x}", "~{x}", "{x} ^ {y}",
    "{x} + {w}", "{x} * {w}", "{x} * {s}", "{x} + {s}", "{s} - {x}", "{x} * {s} + {y} * {s}", "{x} - {x}", "{x} ** 2",
    "{x} << 2", "torch.add({x}, {y}, alpha=-1)", "torch.addcmul({x}, {y}, {z}, value={k})", "{x} / ({y} > 0)",
    "{x}.sum()", "{x}.sum({d})", "{x}.sum({d}, keepdim=True) + {y}", "({x} * {y}).sum({d})", "{x}.nansum({d})",
    "{x}.cumsum({d})", "{x}.sign().prod({d})", "{x}.argmax({d})", "{x}.max({d}).indices", "{x}.count_nonzero({d})",
    "{x}.argsort(dim={d}, stable=True)", "{x} @ {y}.to({x}.dtype).mT", "{x}.mT @ {x}", "{x} @ {x}[0]",
    "{x}.float() @ {y}.float().mT + {z}[..., :1]", "{x}.diff(dim={d})",
    "{x}.roll(1, {d}) + {x}.roll(-1, {d}) - 2 * {x}", "{x}.index_add({d}, positions({y}, {n}).flatten()[:{n}], {x})",
    "{x}.scatter_add({d}, positions({y}, {n}), {x})", "torch.arange({n}, device={x}.device) * {s}",
    "{x}[..., None] * {y}[..., None, :]", "{x}.trace()",
]  # fmt: skip
BY_INDEX = [
    "{x} + {i}", "{x} * ({i} - 1)", "{x} * ({i} % 2 == 0)", "{x} > {i} / 2", "{x}[:{i}].sum(0)", "{x}[{i}:].sum()",
    "{x}[..., {i} : 2 * {i} + {k}].sum(-1)", "{x}[: {i} + 1].amax(0)", "{x}[-{i} :: 2].any(0)",
    "({x}[:{i}] * {y}[:{i}]).sum(0)", "{x}[:{i}].mT.mm({y}[:{i}].to({x}.dtype))", "{x}[{i}:].cumsum(0).sum(0)",
    "torch.cat([{x}[{i}:], {y}[:{i}]])", "{x} + {x}[{k} : {i}].shape[0]", "{x}[: {i} + 1].argmin(0)",
    "{x}[:{i}, {i}:].flip(0).sum()", "torch.cat([{x}[:{i}].sort(0).values, {x}[{i}:]])",
]  # fmt: skip
VIEWS = [
    "{x}.transpose(0, {d})", "{x}.movedim({d}, -1)", "{x}.unsqueeze({d})", "{x}.squeeze({d})", "{x}[::2]", "{x}[{k}:]",
    "{x}[..., 1:-1]", "{x}[..., {k}::3]", "{x}[:0]", "{x}[-1]", "{x}.select({d}, 0)", "{x}.diagonal({k})",
    "{x}.unflatten({d}, (-1, 2))", "{x}.chunk(2, {d})[-1]", "{x}.detach()", "{x}[None]",
]  # fmt: skip
VIEWS_BY_INDEX = ["{x}[{i} % len({x})]", "{x}[..., -1 - {i} % {x}.shape[-1]]", "{x}.select({d}, 3 * {i} % {n})"]
# Elements of these may repeat, so they are only read.
REPEATING_VIEWS = ["{x}.expand(2, *{x}.shape)", "{x}.unfold({d}, 2, 1)", "{x}[:1].expand_as({x})"]
# What is written stays small, and is never a view of what it overwrites.
WRITES = [
    "{x}.copy_(convert({y}, {x}.dtype))", "{x}.add_(convert({y}, {x}.dtype)).clamp_(-8, 8)", "{x}.zero_()",
    "{x}.fill_({k})", "{x}.mul_({s}).clamp_(0, 8)", "{x}.abs_()", "{x}.masked_fill_({y} > 0, 1)", "{x}.logical_not_()",
    "{x}.tril_()", "{x}[0] = convert({y}[-1], {x}.dtype)", "{x}[1:] = {x}[:-1].clone()", "{x}[{y} < 0] = 2",
    "{x}.nan_to_num_(0, 1, -1)", "{x}.index_fill_({d}, positions({w}, {n}).flatten()[:2], 1)",
    "torch.maximum({y}.clone(), {z}.clone(), out={x})",
    "{x}[positions({w}, len({x})).flatten()[:1]] = convert({y}[:1], {x}.dtype)",
]  # fmt: skip
WRITES_BY_INDEX = [
    "{x}[{i} % len({x})] = convert({y}[0], {x}.dtype)", "{x}[:{i}] = convert({y}, {x}.dtype)[:{i}]",
    "{x}[{i}:].zero_()", "{x}[..., {i} :: 2] = {i} % 5", "{x}[{i} : {i} + 2].add_(1).clamp_(0, 8)",
    "{x}[{i} % len({x}), {i} :].abs_()",
]  # fmt: skip
