"""Models made of models. See docs/composing.md."""

from .ensemble import Ensemble
from .per_key import PerKey
from .shadow import Shadow
from .split import Split

__all__ = ["Ensemble", "PerKey", "Shadow", "Split"]

COMPOSITIONS = {kind.__name__: kind for kind in (Ensemble, Split, Shadow, PerKey)}
"""By the names that files and saved folders call them."""
