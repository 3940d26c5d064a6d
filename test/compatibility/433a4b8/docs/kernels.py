import torch
import torch_ext as tx
from torch_ext import kernel

N = kernel.size("N")
A = kernel.input("A", (2 * N, N))
C = kernel.compute("C", (N, N), lambda i, j: A[2 * i, j] + A[i + 1, j])

nest = kernel.Nest(A, C)
nest.cache_read(A, at=C.loop("i"))
print(nest)

a = torch.randn(16, 8)
assert torch.equal(nest(a), a[::2] + a[1:9])

assert nest.plan().buffers["A_l1"].elements == "N * max(2, N-1)"
assert nest.plan(N=8).buffers["A_l1"].elements == 56
print(nest.plan(N=64))

H, W = kernel.size("H"), kernel.size("W")
image = kernel.input("image", (H + 2, W + 2))
rows = kernel.compute("rows", (H + 2, W), lambda y, x: kernel.sum(3, lambda k: image[y, x + k]))
blurred = kernel.compute("blurred", (H, W), lambda y, x: kernel.sum(3, lambda k: rows[y + k, x]) / 9)

blur = kernel.Nest(image, blurred)
strips = blur.split(blurred.loop("y"), 16)
blur.compute_at(rows, strips, memory="l1")
blur.parallel(strips)

buffer = blur.plan(H=500, W=100).buffers["rows"]
assert (buffer.elements, buffer.scope, buffer.per_thread) == (18 * 100, "y_block", True)
picture = torch.rand(502, 102)
torch.testing.assert_close(blur(picture), torch.nn.functional.avg_pool2d(picture[None], 3, 1)[0])
