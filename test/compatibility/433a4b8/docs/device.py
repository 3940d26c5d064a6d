import torch
import torch_ext as tx

device = tx.device()
model = torch.nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4).to(device)
for _ in range(5):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    tx.sync()  # the whole step, as one program
assert model.weight.device == torch.device("ext", 0)
