"""ATen operators by what they can be trusted with. One that is in no group gets every check."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CASTS = _names("to _to_copy type_as copy")

MOVES = CASTS | _names("""
    alias broadcast_tensors broadcast_to cat chunk clone constant_pad_nd contiguous detach dropout embedding
    expand expand_as feature_dropout fill flatten flip full full_like gather index index_select lift_fresh_copy
    masked_fill movedim narrow new_full new_ones new_zeros ones ones_like pad permute pixel_shuffle repeat
    reshape reshape_as roll scalar_tensor select slice split split_with_sizes squeeze stack swapaxes t numpy_T
    tile transpose tril triu unbind unflatten unfold unsqueeze view view_as where zeros zeros_like arange
    sym_size sym_numel _assert_tensor_metadata
""")
"""Pass values on unchanged, whatever they are."""

SUMS = _names("""
    add sub rsub neg abs sum mean cumsum batch_norm avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d
""")
"""Keep NaN, and keep ordinary values ordinary."""

PRODUCTS = _names("""
    mul linear matmul mm bmm addmm einsum conv1d conv2d conv3d convolution conv_transpose1d conv_transpose2d
""")
"""Keep NaN. With weights they keep ordinary values ordinary, but a product of activations can overflow."""

KEEP_NAN = MOVES | SUMS | PRODUCTS | _names("div reciprocal pow square sqrt rsqrt")

SELECTIONS = _names("""
    relu relu6 leaky_relu hardtanh clamp clamp_min clamp_max max min amax amin maximum minimum argmax argmin
    topk sort argsort max_pool1d max_pool2d max_pool3d eq ne lt le gt ge sign
""")
"""Take infinity as torch does, which masks rely on, but may drop NaN."""

SQUASHES = _names("softmax log_softmax logsumexp sigmoid tanh exp scaled_dot_product_attention")
"""The same, given their preconditions."""

TAME = (MOVES | SUMS | SELECTIONS | SQUASHES) - {"exp"} | _names("""
    gelu silu mish elu selu hardswish hardsigmoid prelu softplus log_sigmoid erf sin cos floor ceil round
    layer_norm group_norm instance_norm upsample_nearest2d upsample_bilinear2d
""")
"""Make no NaN or infinity out of ordinary values."""

EXACT_ON_INTEGERS = MOVES | _names("""
    add sub rsub neg abs mul eq ne lt le gt ge remainder floor_divide bitwise_and bitwise_or bitwise_xor
    bitwise_not __and__ __or__ __xor__
""")
"""ONNX Runtime takes other operators through floats, or compares only 32 bits."""

TAKE_NEGATIVE_INTEGERS = SUMS | PRODUCTS | SELECTIONS | _names("div fmod index_put")

SYNONYMS = {
    "absolute": "abs",
    "arctan2": "atan2",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "true_divide": "div",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "_embedding_bag": "embedding_bag",
    "_embedding_bag_forward_only": "embedding_bag",
    "expit": "sigmoid",
}
