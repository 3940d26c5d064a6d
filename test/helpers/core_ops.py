"""One call of each overload in ATen's core set."""

import functools

import torch
from op_database import compare, on_device

aten = torch.ops.aten
OVERLOADS = {
    name.removeprefix("aten::"): op
    for name in sorted(torch._C._dispatch_get_all_op_names())
    if name.startswith("aten::")
    for packet, _, overload in [name.removeprefix("aten::").partition(".")]
    if torch.Tag.core in (op := getattr(getattr(aten, packet), overload or "default")).tags
}


@functools.cache
def _arguments():
    """By overload, or else by op. An op that is in neither way here takes what its schema's types suggest."""
    torch.manual_seed(0)
    x, image, volume = torch.rand(3, 4) + 0.1, torch.randn(2, 4, 6, 6), torch.randn(1, 2, 4, 4, 4)
    whole, positions, rows = torch.randint(9, [3, 4]), torch.randint(3, [3, 4]), torch.tensor([2, 0, 2])
    channel, pooled = torch.rand(4) + 0.5, torch.randn(2, 4, 3, 3)
    filters, every = torch.randn(4, 4, 3, 3), [True] * 3
    convolution = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    maxima = aten.max_pool2d_with_indices(image, [2, 2])[1]
    group_moments = aten.native_group_norm(image, channel, channel, 2, 4, 36, 2, 1e-5)[1:]
    layer_moments = aten.native_layer_norm(x, [4], channel, channel, 1e-5)[1:]
    return {
        "_adaptive_avg_pool2d": (image, [4, 3]),
        "_adaptive_avg_pool2d_backward": (pooled, image),
        "_adaptive_avg_pool3d": (volume, [2, 3, 2]),
        "_cdist_forward": (x, x[:2] * 2, 2.0, None),
        "_embedding_bag": (x, rows, torch.tensor([0, 1]), False, 1),
        "_fft_c2r": (torch.fft.rfft(x), [1], 0, 4),
        "_fft_r2c": (x, [1], 0, True),
        "_local_scalar_dense": (x[0, 0],),
        "_log_softmax": (x, 1, False),
        "_native_batch_norm_legit": (image, channel, channel, channel + 1, channel + 2, True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, channel, channel, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, channel, channel, channel, channel, 0.1, 1e-5),
        "_softmax": (x, 1, False),
        "acosh": (x + 1,),
        "adaptive_avg_pool1d": (x, [3]),
        "addmm": (channel, x, torch.randn(4, 4)),
        "any.dim": (whole, 0),
        "any.dims": (whole, [0, 1]),
        "arange": (1, 9, 2),
        "as_strided": (x, [2, 2], [1, 3], 1),
        "atan2.out": (x, x - 1, {"out": torch.empty(3, 4)}),
        "avg_pool1d": (x, [2]),
        "avg_pool2d": (image, [2, 2]),
        "avg_pool2d_backward": (pooled, image, [2, 2], [2, 2], [0, 0], False, True, None),
        "avg_pool3d": (volume, [2, 2, 2]),
        **{f"bitwise_{name}.Scalar": (whole, 5) for name in ("and", "or", "xor")},
        **{f"bitwise_{name}.Tensor": (whole, positions) for name in ("and", "or", "xor")},
        "bitwise_not": (whole,),
        "bmm": (image[0], image[1]),
        "cat": ([x, x * 2], 1),
        "clamp": (x, 0.3, 0.6),
        "clamp.Tensor": (x, x.flip(0), channel),
        "col2im": (torch.randn(2, 8, 9), [4, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "constant_pad_nd": (x, [1, 2], 3.0),
        "convolution": (image, filters, channel, *convolution),
        "convolution_backward": (image * 2, image, filters, [4], *convolution, every),
        "cumsum": (x, 1),
        "div.Scalar_mode": (x, 0.3, {"rounding_mode": "floor"}),
        "div.Tensor_mode": (x, channel, {"rounding_mode": "trunc"}),
        "embedding": (x, positions),
        "embedding_dense_backward": (x, rows, 5, 0, True),
        **dict.fromkeys(("empty", "rand", "randn"), ([2, 3], {"device": "cpu"})),
        "empty_strided": ([2, 3], [1, 2], {"device": "cpu"}),
        "expand": (x, [2, 3, 4]),
        "flip": (x, [0]),
        "full": ([2, 3], 1.5, {"device": "cpu"}),
        "gather": (x, 1, positions),
        "grid_sampler_2d": (image, torch.randn(2, 3, 3, 2), 0, 0, False),
        "index": (x, [None, rows]),
        "index_put": (x, [rows], channel, True),
        "index_select": (x, 1, rows),
        "masked_scatter": (x, whole > 3, image),
        **dict.fromkeys(("max", "min", "prod.dim_int", "unsqueeze", "squeeze.dim"), (x, 1)),
        **dict.fromkeys(("mean.dim", "sum", "var", "squeeze.dims"), (x, [1])),
        "max_pool2d_with_indices": (image, [2, 2]),
        "max_pool2d_with_indices_backward": (pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False, maxima),
        "max_pool3d_with_indices": (volume, [2, 2, 2]),
        "mm": (x, x.T),
        "native_dropout": (x, 0.5, True),
        "native_group_norm": (image, channel, channel, 2, 4, 36, 2, 1e-5),
        "native_group_norm_backward": (image.cos(), image, *group_moments, channel, 2, 4, 36, 2, every),
        "native_layer_norm": (x, [4], channel, channel, 1e-5),
        "native_layer_norm_backward": (x.cos(), x, [4], *layer_moments, channel, channel, every),
        "permute": (x, [1, 0]),
        "randperm": (7, {"device": "cpu"}),
        "reflection_pad1d": (x, [1, 2]),
        **dict.fromkeys(("reflection_pad2d", "replication_pad2d"), (image, [1, 2, 0, 3])),
        **dict.fromkeys(("reflection_pad3d", "replication_pad3d"), (volume, [1, 2, 0, 3, 2, 1])),
        "repeat": (x, [2, 1, 2]),
        "resize_": (x, [2, 5]),
        "scalar_tensor": (2.5, {"device": "cpu"}),
        "scatter.src": (x, 1, x.argsort(1), x * 2),
        "scatter.value": (x, 1, positions, 2.0),
        "scatter_add": (x, 1, positions, x * 2),
        "scatter_reduce": (x, 1, positions, x * 2, "mean", {"include_self": False}),
        "select": (x, 1, 2),
        "select_scatter": (x, channel, 0, 1),
        "slice": (x, 1, 1, 4, 2),
        "slice_scatter": (x, x[:, :2] * 2, 1, 1, 4, 2),
        "split_with_sizes": (x, [1, 2]),
        **dict.fromkeys(("sym_size", "sym_stride", "topk"), (x, 1)),
        "upsample_bilinear2d": (image, [9, 7], False, None),
        "upsample_nearest2d": (image, [9, 7], None),
        "view": (x, [2, 6]),
        "where": (whole > 3, x, channel),
    }


def run_overload(name, way=on_device):
    op, known = OVERLOADS[name], _arguments()
    required = (argument for argument in op._schema.arguments if not argument.has_default_value())
    by_type = (torch.rand(3, 4) + 0.1 if str(argument.type) == "Tensor" else 0.7 for argument in required)
    args = known.get(name) or known.get(name.partition(".")[0]) or tuple(by_type)
    args, kwargs = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    return compare(way, op, args, kwargs, has_values=not name.startswith("empty"))
