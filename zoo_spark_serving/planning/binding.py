"""How a job's columns and names meet a model of tensors, as far as the driver can settle that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from ..codecs.detection import may_have_names
from ..codecs.formats.plain import RawCodec
from ..core.columns import structs
from ..core.columns.reading import is_binary, is_text
from ..core.errors import ConfigError
from ..core.names import same_names, settled_positions
from ..core.tensors import SparseTensor, Specs
from ..models.outages import suppress_refusals
from ..reading.binder import Binder, show_names
from ..reading.columns import InputColumns, payloads_of
from ..reading.conform import sparse_question
from ..reading.values import field_names
from .column_types import looks_raw
from .contract import Contract, Given
from .first_rows import Cost
from .naming import Naming
from .search import Proven, check_names


def bind(contract: Contract, given: Given) -> tuple[Given, Naming, Proven]:
    """The job as it will be read, the orders of its names, and its signature."""
    if _holds_raw_numbers(contract, given):
        given = replace(given, codec=RawCodec())
    info, source = contract.info, given.source
    specs = contract.fixed(given).signature.inputs if contract.is_fixed else None
    inputs = len(specs) if specs else 0 if contract.preprocess else info.required_inputs
    if source.kind == "features" and len(source.columns) == inputs > 1:
        given = replace(given, source=_as_named(source, list(specs or info.input_names)))
    has_names = inputs > 1 or (not specs and not contract.preprocess and len(info.input_names) > 1)
    naming = contract.naming.for_job(source, given.types, has_names and given.source.kind != "features")
    if specs and not contract.example_has_names and _has_payloads(given):
        _learn_names(contract, given, naming, specs)
    proven = contract.for_job(given, naming)
    _check_names(contract, given, naming, list(proven.signature.inputs))
    return given, naming, proven


def refuse_sparse_rows(proven: Proven, given: Given) -> None:
    """A worker would give each of them the same question as its error."""
    ((name, spec),) = proven.signature.inputs.items()
    has_sparse_rows = any(isinstance(tensor, SparseTensor) for row in proven.rows for tensor in row.values())
    if has_sparse_rows or (given.types and structs.is_vector(given.types[0]) and not proven.rows):
        raise ConfigError(sparse_question(name, spec))


def _holds_raw_numbers(contract: Contract, given: Given) -> bool:
    holds_bytes = given.source.kind == "column" and any(map(is_binary, given.types))
    if given.codec or not given.rows or not holds_bytes:
        return False
    specs = contract.declared_inputs
    if specs is None and contract.example is not None:
        specs = contract.fixed(given).signature.inputs
    elif specs is None and not contract.preprocess:
        specs = contract.info.likely_inputs
    return looks_raw(given.rows, specs)


def _learn_names(contract: Contract, given: Given, naming: Naming, specs: Specs) -> None:
    """Reads the first payloads for the names in them.

    That costs a Spark job. Payloads for a model with one input seldom have names, so after one sample
    without any, later jobs skip it.
    """
    worth = Cost.WORK if len(specs) > 1 else Cost.LITTLE if contract.names_may_show else Cost.NOTHING
    columns = None
    with suppress_refusals():  # A DataFrame that cannot be read will say so when it runs.
        columns = given.rows.sample() if given.rows and given.rows.cost() <= worth else None
    if columns is None:
        return
    has_rows = len(columns[0]) > 0
    if len(specs) == 1:
        columns = [
            [value for value in payloads_of(columns[0]) if may_have_names(value) or field_names(value)]
        ]
    if len(columns[0]):
        contract.search(given, naming).sample(given.source, columns, specs)
    contract.names_may_show = bool(len(columns[0]) or naming.learnt) or not has_rows


def _check_names(contract: Contract, given: Given, naming: Naming, inputs: list[str]) -> None:
    source, binder = given.source, Binder(naming.orders)
    labels, fitted = source.names(given.types), contract.info.column_names
    if source.kind == "features":
        check_names(labels, lambda names: binder.positions(names, source.is_list))
        moved = settled_positions(labels, [fitted]) or []
        if contract.preprocess and moved != sorted(moved) and not source.is_list:
            raise ConfigError(
                f"the model was fitted on the columns {show_names(fitted)}, and preprocess would get them in the "
                f"order {show_names(labels)}; pass them in the fitted order, or as an array in the order it wants"
            )
    elif labels:
        check_names(labels, lambda names: binder.inputs(names, inputs, source.is_list))
    naming.log_once(inputs)


def _as_named(source: InputColumns, inputs: Sequence[str]) -> InputColumns:
    """One column for each input. If expressions or nested fields match only some inputs' names, order decides."""
    names = source.names(())
    is_partial = 0 < len(same_names(names, inputs)) < len(names)
    if len(set(names)) < len(names) or (is_partial and names != source.columns):
        names = tuple(map(str, range(len(names))))
    return replace(source, kind="named", inputs=names)


def _has_payloads(given: Given) -> bool:
    """The null type stands for a list of Python values."""
    return any(is_text(type) or is_binary(type) or pa.types.is_null(type) for type in given.types)
