import torch
import torch_ext as tx

lower, b = torch.randn(50, 50).tril() + 10 * torch.eye(50), torch.randn(50)


def substitute(i, x):
    x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


x = tx.fori_loop(0, 50, substitute, torch.zeros(50))
assert torch.allclose(lower @ x, b, atol=1e-4)
