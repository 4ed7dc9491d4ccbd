"""The outputs that a request asks for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ....core.errors import DecodeError, InputError
from ...reading import objects, show
from ...writing import is_unnamed
from .tensors import parameter


@dataclass(frozen=True)
class Asked:
    """What a reply needs from its request."""

    id: Any = None
    wanted: tuple[str, ...] = ()
    classes: tuple[tuple[str, Any], ...] = ()
    """Triton's ``classification``, for the outputs that have it."""
    model_name: Any = None
    is_raw: bool = False

    @classmethod
    def by(cls, document: Any) -> Asked:
        if type(document) is not dict:
            return cls()
        outputs = document.get("outputs") if "inputs" in document else None
        named = (
            [each for each in outputs if type(each) is dict and type(each.get("name")) is str]
            if type(outputs) is list
            else []
        )
        counts = ((each["name"], _classification(each)) for each in named)
        return cls(
            document.get("id"),
            tuple(each["name"] for each in named),
            tuple((name, count) for name, count in counts if count is not None),
            document.get("model_name"),
            bool(raw_contents(document)),
        )

    def check(self) -> None:
        for name, count in self.classes:
            if type(count) is not int or count < 0:
                raise DecodeError(
                    f"classification of output {show(name)} must be a number of classes, found {show(count)}"
                )

    def pick(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        picked = _requested(outputs, self.wanted)
        return picked | {
            name: _top_classes(picked[name], count, name) for name, count in self.classes if count and picked
        }


def raw_contents(document: dict[str, Any]) -> Any:
    return document.get("raw_input_contents") or document.get("rawInputContents")


def _classification(output: dict[str, Any]) -> Any:
    return (
        parameter(output, "classification", "an output") if type(output.get("parameters")) is dict else None
    )


def _top_classes(scores: np.ndarray, count: int, name: str) -> np.ndarray:
    """Triton's ``value:index``, best first."""
    if scores.dtype.kind not in "iuf":
        raise InputError(
            f"classification needs scores, but output {name!r} holds {show(scores.ravel().tolist())}"
        )
    rows, is_float = scores.reshape(len(scores), -1), scores.dtype.kind == "f"
    best = np.argsort(-rows if is_float else ~rows, axis=1, kind="stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, best, 1).flat, best.flat, strict=True)
    return objects([("%f:%d" if is_float else "%d:%d") % pair for pair in pairs], best.shape)


def _requested(outputs: dict[str, np.ndarray], wanted: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Outputs meet the request's names as inputs do: by name, or by order where no name matches."""
    if is_unnamed(outputs) and not set(wanted) & set(outputs):
        outputs = {f"output{name}": each for name, each in outputs.items()}
    if not wanted or not outputs:
        return outputs
    if set(wanted) <= set(outputs):
        return {name: outputs[name] for name in wanted}
    if len(set(wanted)) == len(wanted) == len(outputs) and not set(wanted) & set(outputs):
        return dict(zip(wanted, outputs.values(), strict=True))
    raise InputError(f"the request asks for outputs {show(list(wanted))}; the model has {list(outputs)}")
