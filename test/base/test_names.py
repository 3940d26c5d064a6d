"""A name from the user stays text in everything that is written."""

import csv
import io
import itertools
import re
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from ways import run_stablehlo

import torch_ext as tx
from torch_ext._backend import jit, native
from torch_ext._cli import main

pytestmark = pytest.mark.parametrize(
    "name", ['a") }\n  func.return //', "back\\slash\\", "<b>&amp;]]></text>", "naïve, 名前; \t@run %0 {}"]
)
_numbers = itertools.count()


def defined_in(file_name, source, **names):
    exec(compile(source, file_name, "exec"), names)
    return names["function"]


def test_contexts_attributes_and_file_names(name):
    @tx.composite(f"names.op{next(_numbers)}")
    def op(x, *, label, table):
        return x + len(label) + table[name]

    source = "def function(x): return tx.fori_loop(0, 2, lambda i, c: op(c, label=name, table={name: 1}) + c[i], x)"
    function, x = defined_in(name, source, tx=tx, op=op, name=name), torch.arange(3.0)
    with tx.options(eager=True):
        expected = function(x)
    context = tx.lower(function, x)
    context.set_name_string(name)

    parameters = context.parameter_id_tensor_mapping().values()
    assert torch.equal(run_stablehlo(context.stablehlo_text(), parameters)[0], expected)
    assert context.stablehlo_bytecode()
    for backend in ("native", "xla"):
        with tx.options(backend=backend):
            assert torch.equal(function(x), expected)
    assert name not in native.to_kernels(context._computation()).llvm_ir(jit.host_jit().target)
    outside_strings = re.sub(r'"([^"\\\n]|\\.)*"', "", context.dot())
    assert re.fullmatch(r"[\w\s{}\[\]=;>-]*", outside_strings, re.ASCII) and "func" not in outside_strings


def test_a_composites_name_is_refused(name):
    with pytest.raises(tx.Error, match="name"):
        tx.composite(f"names.{name}")(torch.neg)


def test_kernel_names(name):
    name = name.replace("\n", " ").replace("\t", " ")
    source = tx.kernel.input(name, (tx.kernel.size(name + "n"),))
    result = tx.kernel.compute(name + "2", source.shape, lambda i: source[i] * 2)
    assert tx.kernel.Nest(source, result)(torch.ones(3)).tolist() == [2, 2, 2]


def test_buffer_ids_and_the_csvs_own_name(name, tmp_path):
    path, output, picture = tmp_path / f"{name.replace('/', '')}.csv", tmp_path / "out.csv", tmp_path / "out.svg"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "lower", "upper", "size"), (name, 0, 2, 8)])
    assert main(["plan", str(path), "--output", str(output), "--svg", str(picture)]) == 0
    assert list(csv.reader(io.StringIO(output.read_text("utf-8"))))[1] == [name, "0", "2", "8", "0"]
    assert name in "".join(ElementTree.parse(picture).getroot().itertext())
