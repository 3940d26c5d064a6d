import torch
import torch_ext as tx

with tx.options(backend="xla"):
    assert tx.fori_loop(0, 4, lambda i, c: c + i, torch.zeros(())).item() == 6

mesh = tx.sharding.Mesh((2,), ("rows",))
matrix = tx.sharding.mark_sharding(torch.rand(8, 8), mesh, ("rows", None))
assert "sdy.sharding" in tx.lower(lambda v: matrix @ v, torch.ones(8)).stablehlo_text()
