"""Facts about ATen ops that their schemas do not give."""

from torch_ext._ops.table import Autocast, Kind, Rules

rules = Rules()

rules.add("lift_fresh", "lift_fresh_copy", kind=Kind.LIFT)
rules.add("empty_strided.", "new_empty_strided.", kind=Kind.EMPTY_STRIDED)
rules.add("_local_scalar_dense", kind=Kind.ITEM)
rules.add("index.Tensor", kind=Kind.INDEX)
rules.add(
    "is_same_size", "is_pinned", "_has_same_storage_numel", "_has_compatible_shallow_copy_type", kind=Kind.METADATA
)
# Their schemas hide from autograd that they are views.
rules.add("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", kind=Kind.VIEW)
rules.add("view.dtype", "view_as_real.", "view_as_complex.", "_conj.", "_neg_view.", reinterprets=True)

# They update the running statistics.
rules.add(
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training"), never_falls_back=True
)
# Their decompositions need only ops that have lowerings.
rules.add(
    *("grid_sampler_2d", "dist", "tril_indices", "triu_indices", "_addmm_activation"),
    *("narrow_copy", "permute_copy", "view_copy", "unbind_copy", "as_strided_copy"),
    uses_torch_decomposition=True,
)
# Other ops are given a tensor of the dtype that the number would promote to.
for _name in ("add", "sub", "mul", "div", "floor_divide"):
    rules.add(_name, f"{_name}_", takes_python_numbers=True)

# As autocast on the CPU. The other ops that it knows run in float32.
rules.add(
    *("mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation", "matmul", "linear", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("_convolution", "conv_tbc", "prelu", "mkldnn_rnn_layer"),
    *("scaled_dot_product_attention", "_native_multi_head_attention"),
    autocast=Autocast.LOWER_PRECISION,
)
rules.add("cat", "stack", "index_copy", autocast=Autocast.PROMOTE)
