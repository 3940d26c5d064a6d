import torch
import torch_ext as tx

a = torch.tensor([2.0, 9.0], requires_grad=True)
root = tx.while_loop(lambda x: (x * x - a).abs().max() > 1e-5, lambda x: (x + a / x) / 2, a)
root.sum().backward()
assert torch.allclose(a.grad, 0.5 / a.sqrt())

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
xs = torch.randn(300, 16, 4)


def step(_, x):
    optimizer.zero_grad()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
    return None, loss.detach()


_, losses = tx.scan(step, None, xs)
assert losses[-1] < 1e-3 and optimizer.state[model.weight]["step"] == 300
