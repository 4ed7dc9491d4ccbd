"""Models that are made of other models, which are called their members.

``member.py`` opens the members on the driver, and ``signature.py`` works out the inputs that they share. On a worker,
``running.py`` calls each member and ``answers.py`` puts their answers together.
"""

from .ensemble import Ensemble
from .routers import PerKey, Split
from .shadow import Shadow

__all__ = ["Ensemble", "PerKey", "Shadow", "Split"]

COMPOSITIONS = {kind.__name__: kind for kind in (Ensemble, Split, Shadow, PerKey)}
"""Each class, by the name that YAML files and saved folders use for it."""
