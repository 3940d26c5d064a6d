import torch
import torch_ext as tx


@tx.composite("docs.swish", version=1)
def swish(x, *, beta=1.0):
    """x times the logistic function of beta * x."""
    return x * torch.sigmoid(beta * x)


assert 'stablehlo.composite "docs.swish"' in tx.lower(swish, torch.ones(3)).stablehlo_text()

tx.register_lowering("docs.swish", lambda x, *, beta: torch.nn.functional.silu(x) if beta == 1 else NotImplemented)
tx.compile(swish)(torch.ones(3))
assert "docs.swish on native: <lambda> (priority 0)" in tx.metrics.report()

tx.fori_loop(0, 3, lambda i, c: tx.debug.print("step {}: {:.1f}", i, c.sum()) or c * 2, torch.ones(2))
