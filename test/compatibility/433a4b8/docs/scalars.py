import torch
import torch_ext as tx

context = tx.LoweringContext()
context.build([tx.scalar(1.0) * tx.scalar(2.5, device_data=False)])
assert [x.item() for x in context.parameter_id_tensor_mapping().values()] == [1.0]

w, g = torch.ones(3).to(tx.device()), torch.ones(3).to(tx.device())
tx.metrics.reset()
for rate in (0.0, 0.5, 1.0, -1.0, 0.1):
    w -= rate * g
    tx.sync()
assert tx.metrics.counter("compiles") == 2
