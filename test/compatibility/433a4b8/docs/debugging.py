import torch
import torch_ext as tx


def halve(x):
    return tx.while_loop(lambda c: c.max() > 1, lambda c: c / 2, x)


x = torch.tensor([3.0, 8.0])
with tx.options(eager=True):
    expected = halve(x)
tx.metrics.reset()
assert torch.equal(halve(x), expected) and tx.metrics.counter("fallbacks") == 0
print(tx.metrics.report(), tx.lower(halve, x).kernel_text())
