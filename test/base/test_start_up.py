"""What needs no tensors loads neither torch nor LLVM."""

import pytest
from processes import run_script

HEAVY = 'print(*sorted({"torch", "llvmlite", "numpy"} & sys.modules.keys()), "end")'


@pytest.mark.parametrize(
    "use",
    [
        "tx.Error, tx.options, tx.metrics.report()",
        "assert tx.planner.plan([tx.planner.Buffer('a', 0, 1, 8)]).height == 8",
    ],
)
def test_names_that_need_no_torch(use):
    assert run_script(f"import sys, torch_ext as tx\n{use}\n{HEAVY}") == ["end"]


def test_the_plan_command(tmp_path):
    (path := tmp_path / "buffers.csv").write_text("id,lower,upper,size\na,0,1,8\n")
    source = f"import sys\nfrom torch_ext._cli import main\nassert main(['plan', {str(path)!r}]) == 0\n{HEAVY}"
    printed = run_script(source)
    assert printed[-1] == "end" and not {"torch", "llvmlite", "numpy"} & set(printed)


@pytest.mark.parametrize("context", ["torch.inference_mode()", "torch.device('meta')"])
def test_the_first_use_may_be_under_any_mode(context):
    source = f"""
        import torch, torch_ext as tx
        with {context}:
            tx.fori_loop
        x = torch.ones(2, requires_grad=True)
        tx.fori_loop(0, 2, lambda i, c: c * 3, x).sum().backward()
        print(*x.grad.tolist())
    """
    assert run_script(source) == ["9.0", "9.0"]
