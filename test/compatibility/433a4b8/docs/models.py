import copy

import torch
import torch_ext as tx
from torch import nn

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)).eval()
x = torch.randn(2, 3, 16, 16)

results = [
    tx.compile(model)(x),
    torch.compile(model, backend="torch_ext")(x),
    copy.deepcopy(model).to(tx.device())(x.to(tx.device())).cpu(),
]
assert all(torch.allclose(result, model(x), atol=1e-5) for result in results)
assert "stablehlo.convolution" in tx.lower(model, x).stablehlo_text()

@torch.compile(backend="torch_ext", fullgraph=True)
def recurrent(xs, w):
    return tx.fori_loop(0, len(xs), lambda i, h: (h @ w + xs[i]).tanh(), torch.zeros(4)).sum()


w = torch.randn(4, 4, requires_grad=True)
recurrent(torch.randn(10, 4), w).backward()
assert w.grad.shape == (4, 4)
