"""Text to token ids, with the ``tokenizers`` library alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ..core.errors import ConfigError, InputError, require, reraised
from ..core.tensors import STRING, Specs, TensorSpec
from . import arguments
from .long_texts import LONG_TEXT_ADVICE, is_long, pieces_of, shortened

Tokens: TypeAlias = dict[str, np.ndarray]

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_PAD_TOKENS = ("[PAD]", "<pad>")
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer without one
_MAX_PADDING = 2**23  # Tokens. Past this, one very long text would multiply the size of its batch.


@dataclass(frozen=True)
class Tokenize:
    """Texts, or pairs of them, to int64 tensors that are padded on the right to the batch's longest.

    ``tokenizer`` is a fast tokenizer of ``transformers``, a ``tokenizers.Tokenizer``, or a ``tokenizer.json``
    as a path or as text. ``max_length``, ``outputs`` and ``pad_id`` default to its own. A longer text is cut
    if ``max_length`` is given here or the ``tokenizer.json`` cuts, and is otherwise an error. ``truncate`` says which.
    """

    tokenizer: Any
    max_length: int | None = None
    truncate: bool | None = None
    outputs: Sequence[str] | None = None
    pad_id: int | None = None
    padding: bool = True

    inputs: ClassVar[Specs] = {"text": TensorSpec(STRING, ())}

    def __post_init__(self) -> None:
        backend = _backend(self.tokenizer)
        if self.truncate is None:  # In transformers, the backend holds whatever the last call asked for.
            cuts_by_itself = bool(backend.truncation) and not hasattr(self.tokenizer, "truncation_side")
            arguments.settle(self, "truncate", self.max_length is not None or cuts_by_itself)
        for name, default in _defaults(self.tokenizer, backend).items():
            if getattr(self, name) is None:
                arguments.settle(self, name, default)
        arguments.check_integer(
            self, "max_length", backend.num_special_tokens_to_add(False) + 1, optional=True
        )
        arguments.check_integer(self, "pad_id", lowest=0)
        arguments.check_choice(self, "truncate", (True, False))
        arguments.check_choice(self, "padding", (True, False))
        if not isinstance(self.outputs, list | tuple) or not self.outputs or set(self.outputs) - set(_FIELDS):
            arguments.refuse(self, "outputs", f"a list from {', '.join(_FIELDS)}")
        arguments.settle(self, "outputs", tuple(self.outputs))
        if _splits_special_tokens(self.tokenizer):
            raise ConfigError("Tokenize cannot keep a tokenizer's split_special_tokens; set it to False")
        truncation = _truncation(self.tokenizer, backend)
        backend.no_padding()
        backend.no_truncation()
        if self.truncate and self.max_length:
            backend.enable_truncation(self.max_length, **truncation)
        arguments.settle(self, "tokenizer", backend.to_str())

    def __call__(self, texts: Any) -> Any:
        # One by one, since encode_batch starts a thread per core of the machine, whatever the task was given.
        with panics_as_errors():
            rows = [self._encode(*parts) for parts in _texts_or_pairs(texts)]
        return self._as_batch(rows)

    def _encode(self, *parts: str) -> Tokens:
        """One text or pair. The tokenizer's own result is let go, since it also holds all that was cut off."""
        if is_long(parts, self.max_length):
            parts = shortened(self.tokenizer, parts, self.max_length, bool(self.truncate))
        encoding = _parsed(self.tokenizer).encode(*parts)
        if self.max_length and len(encoding) > self.max_length:
            raise InputError(
                f"expected a text of at most {self.max_length} tokens, got {len(encoding)}{LONG_TEXT_ADVICE}"
            )
        return {name: np.array(getattr(encoding, _FIELDS[name]), np.int64) for name in self.outputs or ()}

    def _as_batch(self, rows: list[Tokens]) -> Any:
        names = self.outputs or ()
        lengths = np.array([len(row[names[0]]) for row in rows], np.int64)
        longest = lengths.max(initial=0)
        if not self.padding or len(rows) * longest - lengths.sum() > _MAX_PADDING:
            return rows
        batch = {}
        for name in names:
            batch[name] = np.full((len(rows), longest), self.pad_id if name == "input_ids" else 0, np.int64)
            for padded, row in zip(batch[name], rows, strict=True):
                padded[: len(row[name])] = row[name]
        if lengths.all() or not longest:
            return batch
        # A text without tokens would be nothing but padding, and a model would answer for that.
        padded_rows = ({name: batch[name][at] for name in names} for at in range(len(rows)))
        return [full if length else row for full, row, length in zip(padded_rows, rows, lengths, strict=True)]

    def pieces(self, text: str) -> list[tuple[int, int]]:
        """Where to cut the text so that each piece fits, between words where it can."""
        return pieces_of(self.tokenizer, text, self.max_length)

    def without_padding(self) -> Tokenize:
        return dataclasses.replace(self, padding=False)

    def __repr__(self) -> str:
        vocabulary = _parsed(self.tokenizer).get_vocab_size()
        rest = ", ".join(
            f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self)[1:]
        )
        return f"Tokenize(<{vocabulary:,} tokens>, {rest})"


@contextlib.contextmanager
def panics_as_errors() -> Iterator[None]:
    """A panic of the tokenizer's Rust code is no ``Exception``, so one text could end the job."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        raise InputError(f"the tokenizer failed on this text: {error}") from error


@functools.lru_cache(maxsize=8)
def _parsed(definition: str) -> Any:
    return require("tokenizers", "hf").Tokenizer.from_str(definition)


def _backend(source: Any) -> Any:
    """A copy, so that the caller's tokenizer keeps its settings."""
    library = require("tokenizers", "hf")
    source = getattr(source, "backend_tokenizer", source)
    if not isinstance(source, str | os.PathLike | library.Tokenizer):
        raise ConfigError(f"Tokenize needs a fast tokenizer or a tokenizer.json, got {type(source).__name__}")
    with reraised(ConfigError, "Tokenize cannot read the tokenizer"):
        if isinstance(source, library.Tokenizer):
            source = source.to_str()
        elif not str(source).lstrip().startswith("{"):
            path = Path(source)
            source = (path / "tokenizer.json" if path.is_dir() else path).read_text("utf-8-sig")
        return library.Tokenizer.from_str(source)


def _splits_special_tokens(source: Any) -> bool:
    """A tokenizer.json has no place for this setting."""
    return any(getattr(source, name, False) for name in ("split_special_tokens", "encode_special_tokens"))


def _truncation(source: Any, backend: Any) -> dict[str, str]:
    # In transformers, the backend holds whatever the last call asked for.
    if hasattr(source, "truncation_side"):
        return {"direction": source.truncation_side}
    settings = backend.truncation or {}
    return {key: settings[key] for key in ("direction", "strategy") if key in settings}


def _defaults(source: Any, backend: Any) -> dict[str, Any]:
    limit = getattr(source, "model_max_length", (backend.truncation or {}).get("max_length"))
    pad_ids = [getattr(source, "pad_token_id", None), (backend.padding or {}).get("pad_id")]
    pad_ids += [*map(backend.token_to_id, _PAD_TOKENS), 0]
    names = getattr(source, "model_input_names", ("input_ids", "attention_mask"))
    return {
        "max_length": int(limit) if limit and limit < _NO_LIMIT else None,
        "outputs": tuple(name for name in _FIELDS if name in names),
        "pad_id": next(pad_id for pad_id in pad_ids if pad_id is not None),
    }


def _texts_or_pairs(texts: Any) -> list[Sequence[str]]:
    columns = list(texts.values()) if isinstance(texts, Mapping) else [texts]
    table = np.column_stack([np.asarray(column, object) for column in columns])
    if table.ndim != 2 or table.shape[1] not in (1, 2):
        raise InputError(f"expected one text or a pair of texts, got {np.prod(table.shape[1:])}")
    for text in table.flat:
        if not isinstance(text, str):  # A step of the user's own can give None for a single row.
            raise InputError(f"Tokenize takes strings, but got {type(text).__name__}")
    return table.tolist()
