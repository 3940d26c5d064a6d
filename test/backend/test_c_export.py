"""Exported objects, linked with `cc` and `-lm` alone, against eager torch."""

import dataclasses
import math
import re
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from c_programs import (
    IS_X86,
    STRICT,
    TARGETS,
    WITH_THREADS,
    Exported,
    RunError,
    as_python_gives_them,
    needs_qemu,
    passed_to_c,
)
from oracle import assert_same
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_ext as tx
from benchmarks import contenders, plain
from benchmarks.loops import WORKLOADS

EXAMPLE = Path(__file__).parent.parent.parent / "examples" / "kalman_c"
both_processors = pytest.mark.parametrize("target", [None, pytest.param("aarch64", marks=needs_qemu)])


def agrees(function, arguments, folder, target=None, tolerance=1e-5, **options):
    ours, theirs = (tree_map_only(torch.Tensor, torch.clone, arguments) for _ in range(2))
    program = Exported(tx.lower(function, *arguments), folder, target)
    results = program(*passed_to_c(ours), **options)
    with tx.options(eager=True):
        assert_same((results, ours), (tree_leaves(function(*theirs)), theirs), tolerance)
    return program


@both_processors
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_ten_loops(name, target, tmp_path):
    workload = dataclasses.replace(WORKLOADS[name], steps=5)
    arguments = contenders.tensors(workload)
    program = Exported(tx.lower(lambda *both: contenders.loop(workload, *both), *arguments), tmp_path, target)
    for sanitize in (False, True) if target is None else (False,):
        assert_same(program(*tree_leaves(arguments), sanitize=sanitize), list(contenders.eager(workload)()), 1e-4)


@both_processors
@pytest.mark.parametrize("name", sorted(plain.CASES.keys() - {"train_regressor"}))
def test_the_plain_programs(name, target, tmp_path):
    function, arguments = plain.CASES[name](30)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "An exported program has room for only")
        program = Exported(tx.lower(function, *arguments), tmp_path, target)
    copies = tree_map_only(torch.Tensor, torch.clone, passed_to_c(arguments))
    ours = as_python_gives_them(program.header, program(*copies, sanitize=target is None))
    for got, wanted in zip(ours, tree_leaves(function(*arguments)), strict=True):
        assert_same(got, torch.as_tensor(wanted, dtype=got.dtype).detach(), 1e-4)


def _convolutions(x, weight):
    def loss(x, weight):
        grouped = functional.conv2d(x, weight, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)
        back = functional.conv_transpose2d(grouped, weight, stride=2, padding=1, output_padding=(1, 0), groups=2)
        return back.sin().sum() + functional.conv1d(x[..., 0], weight[..., 0].repeat(1, 2, 1)).square().sum()

    return loss(x, weight), torch.func.grad(loss, (0, 1))(x, weight)


def _factorisations(a, b):
    spread = a @ a.mT + a.shape[-1] * torch.eye(a.shape[-1])
    factors = torch.linalg.cholesky(spread), torch.linalg.cholesky(spread, upper=True)
    solved = [
        torch.linalg.solve(spread, b),
        torch.linalg.solve_triangular(spread, b, upper=False),
        torch.linalg.solve_triangular(spread, b.mT, upper=False, left=False),
        torch.linalg.solve_triangular(a / 9, b, upper=True, unitriangular=True),
    ]
    status = torch.linalg.cholesky_ex(spread - spread[..., 2:3, 2:3] * torch.eye(a.shape[-1]) / 2).info > 0
    return factors, solved, status, spread.inverse(), spread.logdet(), torch.linalg.eigvalsh(spread)


def _orders(x):
    ranked = [x.sort(stable=True), x.double().sort(dim=0, descending=True, stable=True)]
    whole = x.nan_to_num(0, 9, -9)
    return ranked, x.topk(3).values, [whole.to(t).argsort(stable=True) for t in (torch.int8, torch.int32, torch.int64)]


def _rotation(a, b, c, steps):
    return tx.fori_loop(0, steps, lambda i, s: (s[1], s[2], s[0].roll(1) + 1), (a, b, c))


def _with_specials():
    x = torch.randint(-3, 4, (7, 33)).float()
    x[0, :6] = torch.tensor([math.nan, -math.inf, -0.0, 0.0, math.inf, math.nan])
    return x


PROGRAMS = {
    "convolutions": lambda: (_convolutions, (torch.randn(2, 4, 7, 6), torch.randn(6, 2, 3, 2))),
    "small factorisations": lambda: (_factorisations, (torch.randn(5, 5), torch.randn(5, 3))),
    "larger factorisations": lambda: (_factorisations, (torch.randn(2, 21, 21), torch.randn(2, 21, 3))),
    "large products": lambda: (lambda a, b: (a @ b.T, a.T @ a), (torch.randn(150, 260), torch.randn(131, 260))),
    "orders": lambda: (_orders, (_with_specials(),)),
    "rotation": lambda: (_rotation, (*torch.randn(3, 333), torch.tensor(4))),
    "a model": lambda: (
        nn.Sequential(nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(10, 2, 16))
        .eval()
        .requires_grad_(False),
        (torch.randn(2, 3, 12),),
    ),
    "dtypes": lambda: (
        lambda h, b, z, m: (h * 3 + h, b.exp(), z * z.conj() + 1j, m.logical_not(), h.pow(h).floor().double() % 3),
        (torch.rand(9).half(), torch.randn(9).bfloat16(), torch.randn(5, dtype=torch.complex64), torch.rand(7) < 0.5),
    ),
    "strides and writes": lambda: (
        lambda x, scale, y, unused: (y.add_(x.T * scale).sum(), x[:0]),
        (torch.randn(5, 4).T, 0.5, torch.randn(5, 4), torch.ones(1)),
    ),
    "layouts": lambda: (lambda x: tx.layout.to_layout(x, tx.layout.Layout(tile=(4, 4))) * 2, (torch.randn(6, 9),)),
}


@both_processors
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_programs(name, target, tmp_path):
    agrees(*PROGRAMS[name](), tmp_path, target, 1e-4)


def _symbols_of(path):
    listed = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout
    return [tuple(line.split()[-2:]) for line in listed.splitlines()]


@pytest.mark.skipif(not IS_X86, reason="it links code for x86-64")
@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("name", ["dtypes", "orders"])
def test_each_level_of_x86(name, target, tmp_path):
    function, arguments = PROGRAMS[name]()
    if target in TARGETS:
        agrees(function, arguments, tmp_path, target, 1e-4)
    tx.lower(function, *arguments).export_c(tmp_path, target=target)
    symbols = _symbols_of(tmp_path / "model.o")
    assert {name for kind, name in symbols if kind == "T"} == {"model_run", "model_error", "model_workspace_bytes"}
    sections = subprocess.run(["readelf", "-SW", tmp_path / "model.o"], capture_output=True, text=True).stdout
    assert not re.search(r" WA\w* ", sections)
    command = ["cc", "-shared", "-nodefaultlibs", "model.o", "-Wl,-z,defs,-z,text,--fatal-warnings", "-lm", "-lc"]
    subprocess.run(command, cwd=tmp_path, check=True)


@needs_qemu
@pytest.mark.parametrize("is_static", [False, True], ids=["by glibc", "by cpuid"])
def test_an_older_processor_gets_an_error(tmp_path, is_static):
    size = Dim("n")
    context = tx.lower(torch.sin, torch.ones(64), dynamic_shapes=[{0: size}])
    for target, cpu, fits in [
        ("x86-64-v4", "Haswell", False),
        ("x86-64-v3", "Nehalem", False),
        ("x86-64-v3", "Haswell", True),
        ("x86-64", "qemu64", True),
    ]:
        # Whole vectors, since qemu touches the lanes that a mask leaves out.
        program, x = Exported(context, tmp_path, target), torch.randn(512)
        options = {"sizes": {"n": 512}, "launcher": ["qemu-x86_64", "-cpu", cpu], "flags": ["-static"] * is_static}
        if fits:
            assert_same(program(x, **options), [x.sin()])
        else:
            with pytest.raises(RunError, match=f"lacks features of {target}"):
                program(x, **options)


@needs_qemu
def test_floats_become_integers_as_arm_converts_them(tmp_path):
    x = torch.tensor([math.nan, math.inf, -math.inf, 1e20, -1e20, -2.7, 300.5]).repeat(3)
    wide, narrow, small = Exported(tx.lower(lambda x: (x.long(), x.int(), x.char()), x), tmp_path, "aarch64")(x)
    for got, top in ((wide, 2**63), (narrow, 2**31)):
        assert got.tolist() == [0, top - 1, -top, top - 1, -top, -2, 300] * 3
    assert torch.equal(small, narrow.char())


@needs_qemu
@pytest.mark.parametrize("source", [torch.int64, torch.int32, torch.float64, torch.float32, torch.uint8], ids=str)
def test_conversions_of_part_of_a_vector(source, tmp_path):
    def convert(x):
        dtypes = torch.bool, torch.int8, torch.uint8, torch.int16, torch.int64, torch.float16, torch.float64
        return [(x[:n] ** x[n]).to(dtype) for n in (2, 3, 7, 19) for dtype in dtypes]

    agrees(convert, (torch.randint(4, (20,)).to(source),), tmp_path, "aarch64")


@both_processors
def test_sizes_are_arguments(target, tmp_path):
    def smooth(x, weight):
        total = torch.zeros(x.shape[1])
        for row in x[1:]:
            total = (total * weight + row).tanh()
        return total, x[2:].sum(1) / len(x)

    shapes = {"x": [Dim("rows", min=4), Dim("width")]}
    program = Exported(tx.lower(smooth, torch.ones(6, 5), 0.5, dynamic_shapes=shapes), tmp_path, target)
    assert "model_workspace_bytes(int64_t size_rows, int64_t size_width)" in program.header
    for rows, width in [(4, 2), (9, 67), (130, 16)]:
        x = torch.randn(rows, width)
        assert_same(program(x, 0.25, sizes={"rows": rows, "width": width}), list(smooth(x, 0.25)))
    for rows, width in [(4, 1), (2, 8)]:
        with pytest.raises(RunError, match="A size is"):
            program(torch.ones(rows, width), 0.25, sizes={"rows": rows, "width": width})


def test_the_header_gives_a_size_as_a_formula(tmp_path):
    program = Exported(tx.lower(lambda x: x[::3] * 2, torch.ones(10), dynamic_shapes=[[Dim.AUTO]]), tmp_path)
    assert "float32[(x.shape[0]+2)//3]" in program.header
    assert program(torch.ones(13), sizes={"x.shape[0]": 13})[0].tolist() == [2] * 5


def test_a_size_that_the_code_makes_a_multiple(tmp_path):
    context = tx.lower(lambda x: x.reshape(-1, 2).sum(1), torch.ones(10), dynamic_shapes=[[Dim.AUTO]])
    program, x = Exported(context, tmp_path), torch.arange(14.0)
    assert "x: float32[2*n0]" in program.header
    assert torch.equal(program(x, sizes={"n0": 7})[0], x.reshape(-1, 2).sum(1))


def test_errors_name_their_line(tmp_path):
    def pick(table, indices, power):
        total = 0
        for index in indices:
            total = total + table[index]
        if total < 0:
            raise ValueError("the total is negative")
        return total * len(str(power))

    first, table = pick.__code__.co_firstlineno, torch.tensor([1.0, -5.0])
    with warnings.catch_warnings(action="ignore"):
        program = Exported(tx.lower(pick, table, torch.zeros(20, dtype=torch.int64), 2.5), tmp_path)
    assert program(table, torch.zeros(20, dtype=torch.int64), 2.5)[0] == 60
    for indices, power, message in [
        (torch.arange(20), 2.5, rf"IndexError: .*\(test_c_export.py:{first + 3}\)"),
        (torch.arange(20) % 2, 2.5, rf"ValueError: the total is negative \(test_c_export.py:{first + 5}\)"),
        (torch.arange(20) * 0, 3.0, "power must be 2.5"),
    ]:
        with pytest.raises(RunError, match=message):
            program(table, indices, power)
    with pytest.raises(RunError, match="aligned"):
        program(table, torch.arange(20), 2.5, setup="workspace += 4;")


@both_processors
@pytest.mark.parametrize("name", ["heat", "pendulums"])
def test_threads_are_the_callers(name, target, tmp_path):
    workload = dataclasses.replace(WORKLOADS[name], steps=4)
    arguments = contenders.tensors(workload)
    program = Exported(tx.lower(lambda *both: contenders.loop(workload, *both), *arguments), tmp_path, target)
    alone = program(*tree_leaves(arguments))
    assert_same(program(*tree_leaves(arguments), setup=WITH_THREADS), alone, 0)
    assert program.notes[0] > 0


def test_nothing_is_allocated_for_a_loop_with_large_temporaries(tmp_path):
    def rows(x):
        result = torch.empty(len(x))
        for i in range(len(x)):
            result[i] = x[i].cumsum(0).flip(0).cumsum(0)[-1]
        return result

    program = agrees(rows, (torch.rand(64, 40_000).double().round(),), tmp_path, setup=WITH_THREADS)
    assert "alloc" not in str(_symbols_of(program.folder / "model.o"))


def test_a_loop_can_be_stopped(tmp_path):
    x = torch.ones(3)
    program = Exported(tx.lower(lambda x: tx.while_loop(lambda c: c.sum() > 0, lambda c: c.sqrt(), x), x), tmp_path)
    with pytest.raises(RunError, match="stopped"):
        program(x, setup="own.stop = &stop, context = &own;")


def test_the_random_state_is_the_callers(tmp_path):
    program = Exported(tx.lower(lambda: (torch.randn(4000), torch.rand(5))), tmp_path)
    seeded = "state = {}, own.random_state = &state, context = &own;"
    first = program()
    assert_same(program(setup=seeded.format(0)), first, 0)
    second = program(setup=seeded.format(program.notes[1]))
    assert abs(first[0].std() - 1) < 0.05 and abs(torch.stack([first[0], second[0]]).corrcoef()[0, 1]) < 0.06


def test_two_exports_link_into_one_cpp_program(tmp_path):
    names = {"*/ #error ??/\n": torch.ones(2), "int": torch.ones(2), "int ": 1.0}
    tx.lower(lambda table: sum(table.values()), names).export_c(tmp_path, "first")
    tx.lower(lambda t: t.exp(), torch.ones(2)).export_c(str(tmp_path), "second")
    (tmp_path / "main.c").write_text("""
        #include "first.h"
        #include "second.h"
        #include "first.h"
        int main(void) {
            const float x[] = {1, -2};
            float y[2], z[2];
            return first_run(NULL, NULL, x, x, 4, y) || second_run(NULL, NULL, y, z) || z[1] != 1 || !*first_error(-1);
        }
    """)
    for compiler in (["cc", *STRICT], ["c++", "-Wall", "-Werror"]):
        subprocess.run([*compiler, "main.c", "first.o", "second.o", "-lm"], cwd=tmp_path, check=True)
        subprocess.run([tmp_path / "a.out"], check=True)


def test_a_graph_of_the_device(tmp_path):
    x, weight = torch.ones(3).to(tx.device()), torch.arange(3.0).to(tx.device())
    context = tx.LoweringContext()
    context.build([x * weight + 2], [x])
    assert Exported(context, tmp_path)(torch.full((3,), 4.0))[0].tolist() == [2, 6, 10]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.special.airy_ai(x), r"airy_ai.* at .*test_c_export.py:\d+ runs in Python or in ATen"),
        (lambda x: torch.fft.rfft(x), r"fft at .*test_c_export.py:\d+ needs a kernel of ATen"),
        (lambda x: torch.linalg.eigvals(x), r"eig.* at .*test_c_export.py:\d+ needs"),
        (nn.BatchNorm1d(20), "writes to num_batches_tracked"),
    ],
)
def test_what_cannot_stand_alone_is_refused(function, cause, tmp_path):
    with pytest.raises(tx.Error, match=cause):
        tx.lower(function, torch.eye(20)).export_c(tmp_path)
    assert not list(tmp_path.iterdir())


def test_mistakes(tmp_path):
    context = tx.lower(torch.sin, torch.ones(2))
    (tmp_path / "file").touch()
    for arguments, cause in [
        ((tmp_path, "../up"), "C identifier"),
        ((tmp_path, "9lives"), "C identifier"),
        ((tmp_path, "model", "sparc"), "Choose one of"),
        ((None,), "path of a folder"),
        ((tmp_path / "file",), "cannot be written"),
    ]:
        with pytest.raises(tx.Error, match=cause):
            context.export_c(*arguments)
    with pytest.raises(tx.Error, match="overlap"):
        tx.lower(torch.sin, torch.ones(8).unfold(0, 4, 1)).export_c(tmp_path)


def test_the_kalman_example(tmp_path):
    command = ["make", "-s", "-C", EXAMPLE, f"PYTHON={sys.executable}", f"BUILD={tmp_path}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    as_read, filtered = map(float, re.findall(r"\d\.\d+", printed))
    assert filtered < as_read / 2
    assert (tmp_path / "kalman.o").stat().st_size < 64 << 10
    track = runpy.run_path(str(EXAMPLE / "export.py"))["track"]
    agrees(track, (torch.zeros(4), torch.eye(4), torch.randn(30, 2), 0.5), tmp_path, tolerance=1e-4)
