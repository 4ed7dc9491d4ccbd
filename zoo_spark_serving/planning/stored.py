"""What a pickled Scorer holds: its arguments, and what it has learnt from rows, under a format version.

A saved function may hold a Scorer, so this is a stored format. The planner and its parts are never in it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import pyarrow as pa

from ..codecs.paths import PathCodec
from ..core.columns.table import NOT_FOR_ARROW, Table
from ..core.errors import ConfigError
from ..core.tensors import Limits, Tensors
from ..scoring.plan import Settings
from .planner import Planner
from .signature import Remembered

FORMAT_VERSION = 1

State = dict[str, Any]


def arguments_of(planner: Planner) -> State:
    """The Scorer's arguments. The model is given as it was opened, so that its files are not needed again."""
    setup = planner.setup
    return {
        "model": setup.package,
        "inputs": setup.inputs,
        "example": setup.example,
        "allowed_root": setup.allowed_root,
        "settings": dataclasses.asdict(setup.settings),
        "overrides": setup.overrides,
    }


def state_of(planner: Planner) -> State:
    remembered = planner.remembered()
    learnt = {**vars(remembered), "instance": _plain(remembered.instance)}
    return {"format_version": FORMAT_VERSION, "arguments": arguments_of(planner), "learnt": learnt}


def planner_from(state: State) -> Planner:
    arguments, learnt = state["arguments"], state["learnt"]
    settings = Settings(**arguments["settings"] | {"limits": Limits(**arguments["settings"]["limits"])})
    instance = {
        name: Table.of(part) if isinstance(part, pa.RecordBatch) else part
        for name, part in learnt["instance"].items()
    }
    planner = Planner(
        arguments["model"], settings, arguments["inputs"], arguments["example"], arguments["allowed_root"],
        arguments["overrides"],
    )  # fmt: skip
    planner.remember(Remembered(**learnt | {"instance": instance}))
    return planner


def in_todays_format(state: State) -> State:
    if "_planner" in state:
        attributes = {name: part for name, part in state.items() if name != "_planner"}
        return _from_old_planner(state["_planner"].__dict__) | {"attributes": attributes}
    if state["format_version"] > FORMAT_VERSION:
        raise ConfigError(
            f"a Scorer was pickled in format {state['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade zoo-spark-serving"
        )
    return state


def _from_old_planner(planner: dict[str, Any]) -> State:
    """Reads the pickles of releases cfe4df5 and 1fa88b9, which hold the whole planner.

    Their classes do not exist here, so the unpickler gives plain objects that only have their attributes.
    """
    if "setup" in planner:
        setup, contract = vars(planner["setup"]), vars(planner["_contract"])
        example, tested, orders = contract["example"], contract["proven"], contract["_naming"].learnt
        proofs = [proof for proofs in planner["_proofs"].values() for proof, _ in proofs]
    else:
        setup = contract = planner
        example, tested, orders, proofs = planner["_example"], planner["signed"], (), []
    arguments = {
        "model": setup["package"],
        "inputs": contract["_inputs"],
        "example": example,
        "allowed_root": planner["_codec"].root if isinstance(planner["_codec"], PathCodec) else None,
        "settings": {**vars(setup["settings"]), "limits": vars(setup["settings"].limits)},
        "overrides": ("format", "preprocess", "postprocess") if planner.get("_has_other_steps") else (),
    }
    learnt = {
        "inputs": tested and tested.signature.inputs,
        "wider": getattr(tested and tested.signature, "wider", {}),
        "instance": _plain(tested.instance if tested else {}),
        "name_orders": orders,
        "mixes_rows": any(proof.signature.max_batch for proof in proofs),
    }
    return {"format_version": 1, "arguments": arguments, "learnt": learnt}


def _plain(instance: Tensors) -> dict[str, Any]:
    """Returns the instance in the form in which it is pickled.

    A table's row is copied, since a slice of an Arrow array would be pickled with all the rows around it.
    """
    parts: dict[str, Any] = instance
    try:
        return {
            name: _copy_of(part[:1].arrow) if isinstance(part, Table) else part
            for name, part in parts.items()
        }
    except NOT_FOR_ARROW:  # A made-up row will stand in for one that holds the user's own objects.
        return {}


def _copy_of(row: pa.RecordBatch) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist(row.to_pylist(), row.schema)
