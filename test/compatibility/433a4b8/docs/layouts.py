import torch
import torch_ext as tx
from torch_ext.layout import Layout, empty, layout_of, raw, stream_layout, to_layout, transfers, view_layout

layout = Layout(grid=(3, 2), tile=(32, 32), faces=(16, 16))
assert layout.shard_shape((53, 100), tiles=False) == (18, 50)  # scalars, before padding
assert layout.shard_shape((53, 100)) == (1, 2)  # tiles
picture = layout.to_svg((53, 100))

x = torch.arange(6.0).reshape(2, 3)
tiled = to_layout(x, Layout(tile=(2, 2), pad="neginf"))
assert raw(tiled).tolist() == [0, 1, 3, 4, 2, -torch.inf, 5, -torch.inf]
assert tiled.min().item() == 0 and layout_of(tiled + 1) == Layout()

columns = view_layout(x, Layout(permute=(1, 0)))
x += 10
assert raw(columns).tolist() == [10, 13, 11, 14, 12, 15] and tiled.max().item() == 5

x = torch.randn(1000, 256)
storage = empty((128, 256), torch.float32, Layout(memory="l1"))
stream = stream_layout(x, storage)
assert transfers(stream)[1] == (65536, 65536, 65536, ((0, 0),))
torch.testing.assert_close((stream * stream).sum(1).cpu(), (x * x).sum(1))

tiles = Layout(grid=(2, 2), tile=(32, 32))
storage = empty((64, 32), torch.float32, Layout(tile=(32, 32), memory="l1"))
a = to_layout(torch.randn(128, 128), tiles)
shared = stream_layout(a, storage, multicast=1)
assert sum(t.nbytes for t in transfers(shared)) == a.nbytes  # each tile is read once
assert transfers(shared)[0].cores == ((0, 0), (0, 1))
assert stream_layout(a, storage, reduce=("sum", 0)).shape == (64, 128)

text = tx.lower(torch.mm, torch.ones(512, 2048), torch.ones(2048, 512)).kernel_text()
assert "to_layout" in text and "stream_layout" in text
