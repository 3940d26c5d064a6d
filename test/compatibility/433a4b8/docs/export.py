import torch
import torch_ext as tx

w = torch.randn(4, 4)
context = tx.lower(lambda n, x: tx.fori_loop(0, n, lambda i, c: (w @ c).tanh(), x), torch.tensor(3), torch.ones(4))
assert "stablehlo.while" in context.stablehlo_text()
assert context.tensor_parameter_id(w) >= 2

x = torch.ones(4, device=tx.device())
context = tx.LoweringContext("doubling")
context.build([x + x], inputs=[x])
assert context.tensor_parameter_id(x) == 0
