import torch
import torch_ext as tx

layer = torch.nn.Linear(8, 8).to(tx.device())
with torch.autocast("ext", dtype=torch.bfloat16):
    y = layer(torch.randn(2, 8).to("ext"))
    loss = torch.nn.functional.mse_loss(y, torch.zeros_like(y))
assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)
