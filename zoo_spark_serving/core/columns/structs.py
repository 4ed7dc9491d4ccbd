"""Spark's struct columns that hold a tensor: ML vectors and rows of the ``image`` source."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ..tensors import SparseTensor
from .reading import Group, Reject, group_equal, is_list, leaf_values, lengths_of, null_mask, read_nested

_DENSE = 1
_RGB_FROM = {1: [0, 0, 0], 3: [2, 1, 0], 4: [2, 1, 0]}  # Spark keeps grey, BGR or BGRA


def _has_fields(type: pa.DataType, *names: str) -> bool:
    return pa.types.is_struct(type) and {field.name for field in type}.issuperset(names)


def is_vector(type: pa.DataType) -> bool:
    return _has_fields(type, "type", "size", "indices", "values")


def is_image(type: pa.DataType) -> bool:
    return _has_fields(type, "height", "width", "nChannels", "data")


def fields_of(column: pa.StructArray) -> dict[str, pa.Array]:
    """The children, null wherever the struct is."""
    return dict(zip((field.name for field in column.type), column.flatten(), strict=True))


def read_vectors(column: pa.StructArray, reject: Reject) -> Iterator[Group]:
    """Dense vectors as arrays. Sparse ones stay sparse."""
    fields = fields_of(column)
    present = ~null_mask(column)
    reject(np.flatnonzero(~present), "null")
    is_dense = leaf_values(fields["type"]) == _DENSE
    dense, sparse = np.flatnonzero(present & is_dense), np.flatnonzero(present & ~is_dense)
    values = fields["values"] if len(dense) == len(column) else fields["values"].take(dense)
    for rows, tensor in read_nested(values, lambda rows, reason: reject(dense[rows], reason)):
        yield dense[rows], tensor
    sizes = leaf_values(fields["size"])
    for positions in group_equal(sizes[sparse, None]):
        yield _sparse_group(fields, sparse[positions], int(sizes[sparse[positions[0]]]), reject)


def _sparse_group(fields: dict[str, pa.Array], rows: np.ndarray, size: int, reject: Reject) -> Group:
    uneven = lengths_of(fields["indices"].take(rows)) != lengths_of(fields["values"].take(rows))
    reject(rows[uneven], "a sparse vector whose indices and values differ in number")
    rows = rows[~uneven]
    index_lists = fields["indices"].take(rows)
    indices, values = index_lists.flatten(), fields["values"].take(rows).flatten()
    owners, columns = np.repeat(np.arange(len(rows)), lengths_of(index_lists)), leaf_values(indices)
    broken = np.unique(owners[(columns < 0) | (columns >= size) | null_mask(indices) | null_mask(values)])
    reject(rows[broken], f"a sparse vector with a null, or an index outside its size of {size}")
    tensor = SparseTensor(
        np.stack([owners, columns.astype(np.int64)]), leaf_values(values), (len(rows), size)
    )
    kept = np.setdiff1d(np.arange(len(rows)), broken)
    return (rows[kept], tensor[kept]) if len(broken) else (rows, tensor)


def read_images(column: pa.StructArray, reject: Reject) -> Iterator[Group]:
    """Each row as RGB uint8 HWC."""
    fields = fields_of(column)
    shapes = np.stack([leaf_values(fields[name]) for name in ("height", "width", "nChannels")], axis=1)
    for row, (height, width, channels) in enumerate(shapes.tolist()):
        data = fields["data"][row].as_py()
        if data is None:
            reject(np.array([row]), "null")
        elif min(height, width) < 1 or channels not in _RGB_FROM or len(data) != height * width * channels:
            reject(np.array([row]), "a file that Spark's image source could not decode")
        else:
            pixels = np.frombuffer(data, np.uint8).reshape(1, height, width, channels)
            yield np.array([row]), pixels[..., _RGB_FROM[channels]]


def struct_leaves(array: pa.Array, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], pa.Array]]:
    """Each tensor in a nest of structs, by its fields. A list of structs, such as top-k, gives one list per field."""
    if pa.types.is_struct(array.type):
        for field, child in fields_of(array).items():
            yield from struct_leaves(child, (*path, field))
    elif is_list(array.type):
        offsets = array.offsets.to_numpy()
        for inner, child in struct_leaves(array.flatten(), path):
            yield inner, pa.ListArray.from_arrays(pa.array(offsets - offsets[0]), child)
    else:
        yield path, array
