"""Working out ``model_version`` from a model's pickle, and from those of a Scorer's arguments that change answers."""

from __future__ import annotations

from typing import Any

from ..codecs.base import Codec
from ..core.errors import ConfigError
from ..models.base import Package, Recipe
from ..models.pickling import Pickled
from ..models.pickling.content import UNPICKLABLE, amended, content_digest, short_digest


def overrides_among(
    model: Any, opened: Package, format: str | Codec, preprocess: Any, postprocess: Any
) -> tuple[str, ...]:
    """The names of the Scorer's arguments that the version of the ``opened`` model does not cover."""
    steps = {"format": None if format in ("auto", opened.format) else format}
    steps |= {"preprocess": preprocess, "postprocess": postprocess}
    given = tuple(name for name, step in steps.items() if step is not None)
    # A stream or a saved pipeline passes a package whose version already covers the arguments that come with it.
    is_named_for_them = isinstance(model, Package) and model.version
    return given if is_named_for_them else (*given, "inputs", "example", "allowed_root", "engine")


def is_scaled(format: str | Codec) -> bool:
    """Whether the format scales pixels. Such a format is spelt out at the end of the version, and is not hashed."""
    return isinstance(format, str) and format.startswith("image:")


class PickleCache:
    """Pickles and hashes each model once. A function is pickled anew each time, since the user may have edited it."""

    def __init__(self) -> None:
        self._by_recipe: dict[int, Pickled] = {}
        self._contents: dict[str, tuple[Pickled, str]] = {}

    def of(self, recipe: Recipe) -> Pickled:
        if id(recipe) not in self._by_recipe or getattr(recipe, "holds_live_code", False):
            self._by_recipe[id(recipe)] = Pickled(recipe, "the model")
        return self._by_recipe[id(recipe)]

    @property
    def libraries(self) -> list[str]:
        """The libraries that the models pickled so far need."""
        return [name for pickled in self._by_recipe.values() for name in pickled.libraries]

    def version(self, package: Package, arguments: dict[str, Any], overrides: tuple[str, ...]) -> str:
        """The package's own version or a digest of its model, amended for whatever else changes answers."""
        around = {
            "preprocess": package.preprocess,
            "postprocess": package.postprocess,
            "format": None if package.format == "auto" or is_scaled(package.format) else package.format,
            "signature": list((package.inputs or {}).items()) or None,
            "name_orders": package.name_orders or None,
            "output_type": package.output_type,
        }
        counted = {*overrides, *(() if package.version else around)}
        changes = {
            name: part for name, part in (around | arguments).items() if part is not None and name in counted
        }
        try:
            recipe = package.recipe
            model = package.version or short_digest(self._content("model", recipe, self.of(recipe)))
            if not changes:
                return model
            pickled = Pickled(changes, "preprocess, postprocess or the codec")
        except ConfigError:
            return UNPICKLABLE  # predict() can still run it; shipping will raise
        return amended(model, self._content("changes", changes, pickled))

    def _content(self, slot: str, value: Any, pickled: Pickled) -> str:
        """Hashes the value's content. That is slower than pickling, so it is skipped if the pickle is the same."""
        before, digest = self._contents.get(slot, (None, ""))
        is_unchanged = before and before.digest == pickled.digest and pickled.has_own_code
        if before is not pickled and not is_unchanged:
            digest = content_digest(value)
        self._contents[slot] = pickled, digest
        return digest
