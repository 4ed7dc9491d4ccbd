"""Opens Hugging Face models: by name from the Hub, from a folder, or as objects in memory ("live" objects).

``choice.py`` finds the model's task. The model then runs in one of two ways.

- A classifier or embedding model that is given no ``params`` becomes a plain torch module with our own steps
  around it, in ``modules.py``. That is faster, and lets ``engine=`` and ``precision=`` apply.
- Any other model, and every live object, is called through its own library, in ``library.py``.

Those two files import torch, so they are imported only once a model is known to need them.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....core.errors import ConfigError, describe, require, require_torch
from ...base import Package, Recipe
from ...files import WEIGHTS, inside
from ...opening import ModelKind, Opener
from ...options import Model
from ...reply_types import ReplyType, checked_output_type
from .choice import is_model_folder, needs_library, task_of_folder, task_of_object

_SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.spm"]
_FILES_OF_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*"]


class HuggingFaceKind(ModelKind):
    """These are ``hf://owner/name``, folders of transformers, sentence-transformers or timm, and live objects.

    ``hf://owner/name@revision`` pins a branch, tag or commit, and ``model_version`` names the commit. The driver
    downloads to the usual cache, and honours ``HF_TOKEN`` and ``HF_HUB_OFFLINE``. Workers need the libraries, but
    no network. Weights run as float32. Pickled weights, and code or kernels of the model's own, need
    ``trust=True``. A string in a row is never opened as a path or a URL.

    Tasks:
        The model's head decides its task. ``params`` have the library's meaning.

        - ``image-classification`` and ``text-classification`` give the best five ``struct<label, score>``, or every
          label for a multi-label model. The params are ``top_k`` and ``function_to_apply``, and for text also
          ``truncation`` and ``max_length``. Two text columns are a pair, in which a column named ``query`` comes
          first.
        - ``zero-shot-classification`` must be named as ``task``, and gives every label. The params are
          ``candidate_labels``, ``hypothesis_template`` and ``multi_label``.
        - ``text-ranking`` must be named too, and gives a ``CrossEncoder``'s score for a pair. The params are
          ``prompt``, ``prompt_name``, ``activation_fn`` and ``apply_softmax``.
        - ``token-classification`` gives a list of entities with their ``start`` and ``end`` in characters. The
          params are ``aggregation_strategy``, ``ignore_labels`` and ``stride``.
        - ``text-generation`` and ``text2text-generation`` give the new text.
        - ``object-detection`` gives a list of ``struct<label, score, box>``. The param is ``threshold``.
        - ``automatic-speech-recognition`` gives the text of a WAV, FLAC, MP3 or Ogg file at any usual rate. The
          params are ``chunk_length_s``, ``stride_length_s`` and ``return_timestamps``, and for Whisper also
          ``language`` and ``task``. Whisper takes up to an hour. A CTC model needs ``chunk_length_s`` for a long
          recording.
        - ``sentence-similarity`` gives the embedding of ``model.encode``. The params are ``prompt``,
          ``prompt_name``, ``normalize_embeddings``, ``truncate_dim`` and ``precision``. ``method`` may be
          ``encode_query`` or ``encode_document``.
        - ``feature-extraction`` gives the last hidden state, and for a timm model the pooled embedding.

        Classifiers and embeddings without ``params`` become a torch module, so ``engine`` and ``tolerance`` apply
        to them. A folder with a setting that would not be honoured is refused, as are adapters and checkpoints with
        missing weights. A folder from another version of transformers is refused if this one would misread it.

    Long texts:
        By default, embeddings, ranking and zero-shot cut a text that is too long. For the other tasks it is that
        row's error. ``long_text`` chooses otherwise. A model that runs inside its library takes at most 1,048,576
        characters.

    Generation:
        A name or folder generates greedily, up to 256 new tokens, unless its own settings or ``params`` say
        otherwise. The params are the fields of ``GenerationConfig``, and those of the library's pipeline. A text
        goes into the tokenizer's chat template, unless the param ``chat`` is false. A live pipeline keeps its own
        defaults, which sample and use no template.

        Typed replies need the ``structured`` extra. They cannot go with beams, stop strings or forced tokens. T5
        has no braces, so it cannot write a struct.

    Live objects:
        A ``SentenceTransformer``, a ``CrossEncoder``, or a pipeline for one of the tasks above is copied with its
        settings and dtype. For any other pipeline, pass a function that calls it. Saving a live object makes a
        pickle.
    """

    uri_prefixes = ("hf://",)

    def open_object(self, model: Any, opener: Opener) -> Package | None:
        if (task := task_of_object(model, opener.options)) is None:
            return None
        from .library import open_live_object

        return replace(open_live_object(model, task, opener.options).as_package(), task=opener.options.task)

    def open_path(self, path: Path, opener: Opener) -> Package | None:
        if not is_model_folder(path, opener):
            return None
        require_torch("hf")
        return _open_folder(path, opener)

    def open_uri(self, uri: str, opener: Opener) -> Package:
        """Downloads a model from the Hub and opens it. Only the driver downloads: workers are sent the recipe."""
        require_torch("hf")
        repository, revision = _split(uri)
        folder = _download(repository, revision, _SETTINGS_FILES + ["*.py"] * opener.trust)
        task_of_folder(folder, opener.options.task)  # This may refuse the model before gigabytes are fetched.
        commit = folder.name  # We name the commit from here on, since the branch could move meanwhile.
        _download(repository, commit, ["model*.safetensors", "*/model*.safetensors"])
        if not any(folder.rglob("*.safetensors")):
            if not opener.trust:
                raise ConfigError("it has no safetensors weights; pass trust=True to load its pickled ones")
            _download(repository, commit, ["*pytorch_model*.bin"])
        return replace(_open_folder(folder, opener), version=f"{repository}@{commit[:12]}")

    def pinned_uri(self, uri: str) -> str:
        repository, revision = _split(uri)
        return f"hf://{repository}@{_download(repository, revision, _SETTINGS_FILES).name}"

    def save(self, package: Package, folder: Path) -> dict[str, Any] | None:
        if "torch" not in sys.modules:
            return None
        from ..torch.module import TorchModule
        from .library import LibraryModel
        from .modules import HeadedModel

        recipe, entry = package.recipe, {"kind": "huggingface", "folder": WEIGHTS}
        if isinstance(recipe, LibraryModel) and (options := recipe.options_to_save()):
            recipe.write(folder / WEIGHTS)
            typed = {"reply_type": recipe.reply_type.declared} if recipe.reply_type else {}
            return {**entry, "options": options, **typed}
        if type(recipe) is TorchModule and isinstance(recipe.module, HeadedModel):
            recipe.module.write(folder / WEIGHTS)
            return {**entry, "head": recipe.module.head}
        return None

    def read(self, entry: dict[str, Any], folder: Path, opener: Opener) -> Recipe | None:
        if entry["kind"] != "huggingface":
            return None
        require_torch("hf")
        from .library import open_with_library
        from .modules import read_module

        weights = inside(folder, entry["folder"])
        if "options" not in entry:
            return read_module(weights, entry["head"], opener.trust)
        options = Model(None, **entry["options"])
        recipe: Any = open_with_library(weights, str(options.task), options, opener.trust)
        if "reply_type" in entry:
            recipe = recipe.with_reply_type(ReplyType(checked_output_type(entry["reply_type"])))
        return recipe.with_options(replace(options, task=None))


def _open_folder(folder: Path, opener: Opener) -> Package:
    from .library import open_with_library
    from .modules import open_as_module

    options = opener.options
    task = task_of_folder(folder, options.task)
    if needs_library(folder, task, options):
        package = open_with_library(folder, task, options, opener.trust).as_package()
    else:
        package = open_as_module(folder, task, opener.trust)
    return replace(package, task=options.task)


def _split(uri: str) -> tuple[str, str | None]:
    """The repository and the revision in ``hf://owner/name[@revision]``."""
    repository, _, revision = uri.removeprefix("hf://").strip("/").partition("@")
    return repository, revision or None


def _download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Returns the model's folder in the Hub's local cache. The folder's name is the commit."""
    hub = require("huggingface_hub", "hf")
    try:
        folder = hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=_FILES_OF_OTHER_RUNTIMES
        )
    except Exception as error:  # The library lets through the errors of whichever HTTP client it uses.
        raise ConfigError(
            f"the download failed ({describe(error)}). Check the name (hf://owner/name), and set HF_TOKEN "
            "for a private model"
        ) from error
    return Path(folder)
