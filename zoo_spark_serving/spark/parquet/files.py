"""Reading Parquet row groups with pyarrow, where that is sure to give the rows that Spark would."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ...columns.reading import is_list
from ...columns.writing import spark_type
from .stores import NeedsSpark, Store, path_of

_BATCH_BYTES = 2**22  # small enough to stay in the CPU's caches between reading and scoring
_MAX_BATCH_ROWS = 8192
_MAX_FILES = 20_000
_CODECS = ("UNCOMPRESSED", "SNAPPY", "GZIP", "ZSTD", "BROTLI", "LZ4", "LZ4_RAW")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class RowGroup:
    store: Store
    path: str
    index: int
    file_shape: tuple[int, int]
    """The rows and row groups that the file had when it was listed."""
    nbytes: int
    middle: int
    """The offset in its file."""
    partition: Mapping[str, str | None]
    """The wanted columns that come from folder names, as text."""


def list_row_groups(store: Store, uris: Sequence[str], wanted: Mapping[str, pa.DataType]) -> list[RowGroup]:
    """``wanted`` has each column's type as Spark would read it."""
    if len(uris) > _MAX_FILES:
        raise NeedsSpark(
            f"there are more than {_MAX_FILES:,} files, whose footers the driver would have to read"
        )
    with ThreadPoolExecutor(32) as pool:
        groups = [
            group
            for found in pool.map(lambda uri: _row_groups_of(store, path_of(uri), wanted), sorted(uris))
            for group in found
        ]
    if len({frozenset(group.partition) for group in groups}) > 1:
        raise NeedsSpark("the files do not all have the same partition folders")
    return groups


def share_out(groups: Sequence[RowGroup], tasks: int) -> list[list[RowGroup]]:
    """The largest first, each to the task that has least so far."""
    shares: list[list[RowGroup]] = [[] for _ in range(tasks)]
    loads = [(0, task) for task in range(tasks)]
    for group in sorted(groups, key=lambda group: -group.nbytes):
        load, task = heapq.heappop(loads)
        shares[task].append(group)
        heapq.heappush(loads, (load + max(group.nbytes, 1), task))
    return [sorted(share, key=lambda group: (group.path, group.index)) for share in shares]


def read_columns(
    group: RowGroup, names: Sequence[str], types: Mapping[str, pa.DataType]
) -> Iterator[list[pa.Array]]:
    """Batches of the named columns, in which a name may repeat."""
    stored = [name for name in dict.fromkeys(names) if name not in group.partition]
    with group.store.open(group.path) as file:
        if (shape := _shape_of(file.metadata)) != group.file_shape:
            raise OSError(
                f"{group.path} changed after it was listed: expected {group.file_shape} rows and row "
                f"groups, got {shape}. Read and score it again"
            )
        for batch in file.iter_batches(16, [group.index], stored, use_threads=False):
            # The footer's sizes are of encoded data, so only rows that were read tell how many will fit.
            fitting = _BATCH_BYTES * len(batch) // max(batch.nbytes, 1)
            file.reader.set_batch_size(max(1, min(fitting, len(batch) * 32, _MAX_BATCH_ROWS)))
            columns = {name: batch[name].cast(types[name]) for name in stored}
            for name, value in group.partition.items():
                columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(batch))
            yield [columns[name] for name in names]


def _row_groups_of(store: Store, path: str, wanted: Mapping[str, pa.DataType]) -> list[RowGroup]:
    try:
        if store.filesystem.get_file_info(path).size == 0:
            return []
        with store.open(path) as file:
            metadata, schema = file.metadata, file.schema_arrow
    except (OSError, pa.ArrowException) as error:
        raise NeedsSpark(f"pyarrow cannot open {path}: {error}") from None
    partition = {name: value for name, value in _folder_values(path).items() if name in wanted}
    _check_columns(path, schema, wanted, partition)
    _check_calendar(path, metadata.metadata or {}, [wanted[name] for name in wanted if name not in partition])
    groups = ((index, metadata.row_group(index)) for index in range(metadata.num_row_groups))
    return [
        RowGroup(
            store, path, index, _shape_of(metadata), group.total_byte_size, _middle(path, group), partition
        )
        for index, group in groups
        if group.num_rows
    ]


def _middle(path: str, group: Any) -> int:
    first, *_ = chunks = [group.column(index) for index in range(group.num_columns)]
    if first.compression not in _CODECS:
        raise NeedsSpark(f"{path} is compressed with {first.compression}")
    # As Spark's reader has it. Some writers leave gaps between the chunks, which do not count.
    return _start(first) + sum(chunk.total_compressed_size for chunk in chunks) // 2


def _start(chunk: Any) -> int:
    return min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))


def _shape_of(metadata: Any) -> tuple[int, int]:
    return metadata.num_rows, metadata.num_row_groups


def _folder_values(path: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in path.split("/")[:-1] if "=" in folder)
    # Spark escapes single characters, not UTF-8 bytes.
    return {
        unquote(name, "latin-1"): None if value == _NULL_PARTITION else unquote(value, "latin-1")
        for name, _, value in pairs
    }


def _check_columns(
    path: str, schema: pa.Schema, wanted: Mapping[str, pa.DataType], partition: Mapping[str, str | None]
) -> None:
    for name, type in wanted.items():
        stored = [field for field in schema if field.name.lower() == name.lower()]
        if name in partition and not stored:
            continue
        if name in partition or [field.name for field in stored] != [name]:
            raise NeedsSpark(f"column {name!r} is missing from {path}, or is there twice or in another case")
        if _comparable(stored[0].type) != _comparable(type):
            raise NeedsSpark(f"column {name!r} is {stored[0].type} in {path}, which Spark converts to {type}")


def _check_calendar(path: str, metadata: Mapping[bytes, bytes], types: Sequence[pa.DataType]) -> None:
    is_legacy = metadata.get(b"org.apache.spark.version", b"9") < b"3.1" or any(
        b".legacy" in key for key in metadata
    )
    if is_legacy and any(word in str(type) for type in types for word in ("date32", "timestamp")):
        raise NeedsSpark(f"{path} may hold dates in the Julian calendar, which Spark converts")


def _comparable(type: pa.DataType) -> object:
    """Equal for types that hold the same values."""
    if pa.types.is_dictionary(type):
        return _comparable(type.value_type)
    if pa.types.is_map(type):
        return "map", _comparable(type.key_type), _comparable(type.item_type)
    if is_list(type):
        return "list", _comparable(type.value_type)
    if pa.types.is_struct(type):
        return [(field.name, _comparable(field.type)) for field in type]
    return "timestamp" if pa.types.is_timestamp(type) and type.unit != "ns" else spark_type(type)
