"""Two text columns for a model that takes a pair of texts, such as a cross-encoder, without ``inputs=``."""

from __future__ import annotations

from collections.abc import Sequence

from ..core.tensors import STRING, Specs, TensorSpec
from ..models.base import Recipe

_PLACES = {"query": 0, "text_pair": 2}


def takes_pairs(recipe: Recipe) -> bool:
    return bool(getattr(getattr(recipe, "module", recipe), "takes_pairs", False) is True)


def pair_inputs(names: Sequence[str], declared: Specs | None) -> Specs | None:
    """The columns as inputs, in their order unless a name says otherwise. None where ``declared`` will do."""
    if len(set(names)) != 2 or not declared or set(declared.values()) != {TensorSpec(STRING)}:
        return None
    own = [name.lower() for name in declared]
    places = _PLACES if len(own) == 1 else dict(zip(own, (0, 2), strict=False))
    if len(own) > 1 and len({name.lower() for name in names} & set(own)) == 2:
        return None
    return dict.fromkeys(sorted(names, key=lambda name: places.get(name.lower(), 1)), TensorSpec(STRING))
