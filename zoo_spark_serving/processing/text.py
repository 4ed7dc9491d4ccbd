"""The built-in step ``Tokenize``, which turns texts into token ids with the ``tokenizers`` library alone.

A tokenizer needs some hundred bytes of memory for each byte of a text, even for the part that it then truncates.
So ``_TextCutter`` shortens a very long text first, in a way that leaves the kept tokens as they would have been.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ..core import tally
from ..core.errors import ConfigError, InputError, require, reraised
from ..core.tensors import STRING, Specs, TensorSpec
from ..core.text import decode_text
from . import arguments

Tokens: TypeAlias = dict[str, np.ndarray]

MAX_BYTES = 2**20  # A row is an error if more bytes than this of one text would have to be tokenized.
NO_LIMIT = 10**9  # A token limit this large means none. transformers writes 1e30 for that.
LONG_TEXT_ADVICE = '. To cut it or to read it in pieces, pass zs.Model(model, long_text="cut") or "chunk"'

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_MAX_PADDING = 2**23  # A batch that would need more padding tokens is returned unpadded, as a list of rows.
_MAX_PAIR_TOKENS = 2**19  # A pair is an error if truncating it would make the tokenizer hold more tokens.
_LONG = 2**15  # A text of more characters than this is shortened before it is tokenized.
_CHARACTERS_PER_TOKEN = (
    32  # A text is also shortened if it has more characters than this per token of ``max_length``.
)
_SEPARATORS = r"[\s,\uff0c\u3002]"  # The last two are the Chinese comma and full stop.
_WORD_END = re.compile(rf"(?<=[^\W_]){_SEPARATORS}")

# These normalizers, pre-tokenizers and regular expressions treat each word without regard to the others.
_LOCAL_KINDS = {
    "BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Prepend", "Strip",
    "StripAccents", "BertPreTokenizer", "ByteLevel", "CharDelimiterSplit", "Digits", "Metaspace", "Punctuation",
    "Whitespace", "WhitespaceSplit",
}  # fmt: skip
_LOCAL_PATTERNS = {" ", " {2,}", r"\s+", "``", "''"} | {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # These give the patterns of Qwen and of Llama 3.
}


@dataclass(frozen=True)
class Tokenize:
    """Turns texts, or pairs of texts, into int64 tensors that are padded on the right to the batch's longest.

    ``tokenizer`` is a fast tokenizer of ``transformers``, a ``tokenizers.Tokenizer``, or a ``tokenizer.json``
    as a path or as text. The step keeps it as that text. ``max_length``, ``outputs`` and ``pad_id`` default to the
    tokenizer's own. ``truncate`` says whether a longer text is cut or is an error. By default it is cut only if
    ``max_length`` is given here, or the ``tokenizer.json`` asks for truncation.

    It needs the ``hf`` extra. With ``padding=False``, only texts of equal length share a batch, and the Scorer
    chooses that by itself if padding changes the model's answer. For pairs, declare two string inputs. A text is
    that row's error if more than 1 MiB of it would have to be tokenized.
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
        truncation = _truncation(self.tokenizer, backend)
        if self.truncate is None:
            arguments.set_field(self, "truncate", self.max_length is not None or "max_length" in truncation)
        for name, default in _defaults(self.tokenizer, backend).items():
            if getattr(self, name) is None:
                arguments.set_field(self, name, default)
        arguments.check_integer(
            self, "max_length", backend.num_special_tokens_to_add(False) + 1, optional=True
        )
        arguments.check_integer(self, "pad_id", lowest=0)
        arguments.check_choice(self, "truncate", (True, False))
        arguments.check_choice(self, "padding", (True, False))
        if not isinstance(self.outputs, list | tuple) or not self.outputs or set(self.outputs) - set(_FIELDS):
            arguments.refuse(self, "outputs", f"a list from {', '.join(_FIELDS)}")
        arguments.set_field(self, "outputs", tuple(self.outputs))
        backend.no_padding()
        backend.no_truncation()
        how = {key: truncation[key] for key in ("direction", "strategy") if key in truncation}
        if self.truncate and self.max_length:
            backend.enable_truncation(self.max_length, **how)
        elif set(how.values()) - {"right", "longest_first"}:
            # This cuts nothing. It records the side to cut, in case ``long_text="cut"`` is asked for later.
            backend.enable_truncation(NO_LIMIT, **how)
        arguments.set_field(self, "tokenizer", backend.to_str())

    def __call__(self, texts: Any) -> Any:
        # Texts are encoded one by one. encode_batch would use every core, however few cores the Spark task was given.
        with panics_as_errors():
            encoded = [self._encode(*parts) for parts in _texts_or_pairs(texts)]
        tally.count({"cut_texts": sum(is_cut for _, is_cut in encoded)})
        return self._as_batch([tokens for tokens, _ in encoded])

    def _encode(self, *parts: str) -> tuple[Tokens, bool]:
        """Encodes one text or pair, and says whether it was cut.

        We keep only arrays, since the library's result also holds what was cut off.
        """
        if _is_long(parts, self.max_length):
            parts = _cutter(self.tokenizer).shortened(parts, self.max_length, bool(self.truncate))
        encoding = _parsed(self.tokenizer).encode(*parts)
        if self.max_length and len(encoding) > self.max_length:
            raise InputError(
                f"expected a text of at most {self.max_length} tokens, got {len(encoding)}{LONG_TEXT_ADVICE}"
            )
        tokens = {name: np.array(getattr(encoding, _FIELDS[name]), np.int64) for name in self.outputs or ()}
        if not self.truncate or len(encoding) != self.max_length:
            return tokens, False
        # The library may stop reading at the limit, so a text that leaves nothing over is counted in full.
        return tokens, bool(encoding.overflowing) or _cutter(self.tokenizer).length(parts) > len(encoding)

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
        # A text without tokens stays empty. Otherwise the model would give it an answer from padding alone.
        padded_rows = ({name: batch[name][at] for name in names} for at in range(len(rows)))
        return [full if length else row for full, row, length in zip(padded_rows, rows, lengths, strict=True)]

    def pieces(self, text: str, is_too_long: Callable[[str], bool] | None = None) -> list[tuple[int, int]]:
        """Splits a text into pieces of at most ``max_length`` tokens, and gives the start and end of each.

        A piece is also shortened for as long as ``is_too_long`` says so.
        """
        if not self.max_length:
            return [(0, len(text))]
        return _cutter(self.tokenizer).spans(text, self.max_length, is_too_long or (lambda piece: False))

    def without_padding(self) -> Tokenize:
        return dataclasses.replace(self, padding=False)

    def __repr__(self) -> str:
        vocabulary = _parsed(self.tokenizer).get_vocab_size()
        rest = ", ".join(
            f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self)[1:]
        )
        return f"Tokenize(<{vocabulary:,} tokens>, {rest})"


def length_classes(lengths: Sequence[int], most_tokens: int = 2**13) -> list[int]:
    """Groups texts by length, and returns each text's group number.

    A group pads to at most ``most_tokens``, and at most about half of it would be padding.
    """
    keys, key, count, total = [0] * len(lengths), 0, 0, 0
    for at in np.argsort(lengths, kind="stable").tolist():
        length = max(lengths[at], 16)  # Padding up to 16 tokens costs less than another call.
        if count and (count + 1) * length > min(most_tokens, 2 * (total + length)):
            key, count, total = key + 1, 0, 0
        keys[at], count, total = key, count + 1, total + length
    return keys


@contextlib.contextmanager
def panics_as_errors() -> Iterator[None]:
    """Makes a panic in the tokenizer's Rust code the row's error, where it would otherwise end the job.

    The panic's class is not an ``Exception`` and cannot be imported, so we know it by its name.
    """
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
    """A new ``tokenizers.Tokenizer``, so that the caller's own keeps its settings."""
    library = require("tokenizers", "hf")
    if any(getattr(source, name, False) for name in ("split_special_tokens", "encode_special_tokens")):
        # A tokenizer.json has no place for this setting.
        raise ConfigError("Tokenize cannot keep a tokenizer's split_special_tokens; set it to False")
    source = getattr(source, "backend_tokenizer", source)
    if not isinstance(source, str | os.PathLike | library.Tokenizer):
        raise ConfigError(f"Tokenize needs a fast tokenizer or a tokenizer.json, got {type(source).__name__}")
    with reraised(ConfigError, "Tokenize cannot read the tokenizer"):
        if isinstance(source, library.Tokenizer):
            source = source.to_str()
        elif not str(source).lstrip().startswith("{"):
            path = Path(source, "tokenizer.json") if Path(source).is_dir() else Path(source)
            source = decode_text(path.read_bytes(), path.name)
        return library.Tokenizer.from_str(source)


def _truncation(source: Any, backend: Any) -> dict[str, Any]:
    """Returns the tokenizer's own truncation settings.

    For a tokenizer of transformers they are not read from the backend, which holds only what the last call asked for.
    """
    if hasattr(source, "truncation_side"):
        return {"direction": source.truncation_side}
    return backend.truncation or {}


def _defaults(source: Any, backend: Any) -> dict[str, Any]:
    limit = getattr(source, "model_max_length", (backend.truncation or {}).get("max_length"))
    pad_ids = [getattr(source, "pad_token_id", None), (backend.padding or {}).get("pad_id")]
    pad_ids += [*map(backend.token_to_id, ("[PAD]", "<pad>")), 0]
    names = getattr(source, "model_input_names", ("input_ids", "attention_mask"))
    return {
        "max_length": int(limit) if limit and limit < NO_LIMIT else None,
        "outputs": tuple(name for name in _FIELDS if name in names),
        "pad_id": next(pad_id for pad_id in pad_ids if pad_id is not None),
    }


def _texts_or_pairs(texts: Any) -> list[Sequence[str]]:
    columns = list(texts.values()) if isinstance(texts, Mapping) else [texts]
    table = np.column_stack([np.asarray(column, object) for column in columns])
    if table.ndim != 2 or table.shape[1] not in (1, 2):
        raise InputError(f"expected one text or a pair of texts, got {np.prod(table.shape[1:])}")
    for text in table.flat:
        if not isinstance(text, str):  # A user's step may have given None for one row.
            raise InputError(f"Tokenize takes strings, but got {type(text).__name__}")
    return table.tolist()


def _is_long(parts: Sequence[str], max_length: int | None) -> bool:
    """Whether a text or pair could take much memory to tokenize as it is."""
    if sum(map(len, parts)) > min(_CHARACTERS_PER_TOKEN * (max_length or _LONG), _LONG):
        return True
    if max_length is None or len(parts) == 1:
        return False
    # The memory for a pair grows with the product of its two token counts. At worst, each byte is a token.
    return 4 * math.prod(len(part.encode()) for part in parts) > _MAX_PAIR_TOKENS * max_length


class _TextCutter:
    """Cuts texts between words for one tokenizer.

    Most tokenizers split a text into words, and then treat each word alone. For those, the words that lie well
    past the last kept token can be left out. For any other tokenizer, a text is tokenized whole or refused.
    """

    def __init__(self, definition: str) -> None:
        self._tokenizer = require("tokenizers", "hf").Tokenizer.from_str(definition)
        truncation = self._tokenizer.truncation or {}
        self._keeps_end = truncation.get("direction") == "left"
        self._cuts_both = truncation.get("strategy") == "longest_first"
        self._tokenizer.no_truncation()
        self._can_cut = _treats_words_alone(self._tokenizer)

    def shortened(self, parts: Sequence[str], max_length: int | None, truncate: bool) -> tuple[str, ...]:
        """A shorter text or pair, for which the step gives the same tokens as for ``parts``."""
        if max_length is None:
            return tuple(map(self._whole, parts))
        if truncate and len(parts) == 2:
            return self._shortened_pair(parts, max_length)
        kept = tuple(self._kept(part, max_length) for part in parts)
        if not truncate and kept != tuple(parts):
            raise InputError(
                f"expected a text of at most {max_length} tokens, got more in {sum(map(len, parts)):,} characters"
                + LONG_TEXT_ADVICE
            )
        return kept

    def length(self, parts: Sequence[str]) -> int:
        """The number of tokens in a text or pair that is not truncated, with the special ones."""
        return len(self._tokenizer.encode(*parts))

    def spans(self, text: str, max_length: int, is_too_long: Callable[[str], bool]) -> list[tuple[int, int]]:
        """The start and end of each piece, in characters. The pieces cover the whole text."""
        encoding = self._tokenizer.encode(self._whole(text), add_special_tokens=False)
        offsets, words = encoding.offsets, encoding.word_ids
        room = max_length - self._tokenizer.num_special_tokens_to_add(False)

        def position_of(token: int) -> int:
            return offsets[token][0] if token < len(offsets) else len(text)

        def fits(piece: str) -> bool:
            return self._count(piece) <= room and not is_too_long(piece)

        spans, first, start = [], 0, 0
        while True:
            # The piece has the tokens from ``first`` up to ``last``. It shrinks until it ends with a word and fits.
            # A piece may be tokenized differently than it was within the text, so it is counted by itself.
            last = min(first + room, len(offsets))
            while last > first + 1:
                splits_a_word = last < len(offsets) and words[last] == words[last - 1] != words[first]
                if not splits_a_word and fits(text[start : position_of(last)]):
                    break
                last -= 1
            spans.append((start, position_of(last)))
            if last >= len(offsets):
                return spans
            first, start = last, position_of(last)

    def _shortened_pair(self, pair: Sequence[str], max_length: int) -> tuple[str, ...]:
        """Shortens both texts of a pair, in such a way that the text with more tokens still has more afterwards.

        That matters because the tokenizer gives the extra token to the longer text when it truncates to an odd total.
        """
        texts, counts = list(pair), [0, 0]
        small, large = (0, 1) if len(pair[0]) <= len(pair[1]) else (1, 0)
        counts[small] = self._count(self._whole(texts[small]))
        texts[large] = self._kept(texts[large], max(counts[small], max_length))
        counts[large] = self._count(texts[large])

        fewer, more = (0, 1) if counts[0] <= counts[1] else (1, 0)
        head = self._kept(texts[fewer], max_length)
        if (count := self._count(head)) < counts[fewer]:
            texts[fewer], counts[fewer] = head, count
            texts[more] = self._kept(texts[more], max(count, max_length))
            counts[more] = self._count(texts[more])
        if self._encodings_for_pair(counts, max_length) * max_length > max(_MAX_PAIR_TOKENS, 32 * max_length):
            raise InputError(
                f"expected a pair of texts that can be cut between words to {max_length} tokens, got texts of "
                f"{len(pair[0]):,} and {len(pair[1]):,} characters that cannot"
            )
        return tuple(texts)

    def _encodings_for_pair(self, counts: Sequence[int], max_length: int) -> int:
        """Estimates how many encodings the library makes for a pair of texts with these token counts.

        The library splits what it truncates into pieces, and encodes every pairing of the two texts' pieces.
        """
        room = max_length - self._tokenizer.num_special_tokens_to_add(True)
        fewer, more = sorted(counts)
        kept = max(min(fewer, room // 2) if self._cuts_both else fewer, 1)
        return max(math.ceil(fewer / kept), 1) * math.ceil(more / max(room - kept, 1))

    def _kept(self, text: str, tokens: int) -> str:
        """Returns a part of the text that has more than ``tokens`` tokens, from the side that truncation keeps.

        It returns the whole text if no such part can be cut off.
        """
        size = tokens
        while self._can_cut and size < min(len(text), MAX_BYTES):
            start = max(len(text) - 2 * size, 0) if self._keeps_end else size
            if cut := _WORD_END.search(text, start, start + size):
                part = text[cut.start() :] if self._keeps_end else text[: cut.start()]
                if self._fits(part) and self._count_unchanged(part) > tokens:
                    return part
            size *= 2
        return self._whole(text)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _count_unchanged(self, part: str) -> int:
        """Counts the tokens of ``part`` that are sure to be the same in the whole text.

        The two words next to the cut are not counted, since they may have other tokens in the whole text.
        """
        words = self._tokenizer.encode(part, add_special_tokens=False).word_ids
        next_to_cut = list(dict.fromkeys(words if self._keeps_end else reversed(words)))[:2]
        return sum(word not in next_to_cut for word in words)

    def _whole(self, text: str) -> str:
        """Returns the text unchanged, or raises ``InputError`` if it is too long to be tokenized."""
        if not self._fits(text):
            raise InputError(
                f"expected a text of at most {MAX_BYTES:,} bytes, or one that max_length lets the tokenizer "
                f"cut between words, got one of {len(text):,} characters"
            )
        return text

    def _fits(self, text: str) -> bool:
        if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
            return False
        if text.isascii() or (normalizer := self._tokenizer.normalizer) is None:
            return True
        # Normalizing can turn one character into eighteen.
        pieces = (text[start : start + _LONG] for start in range(0, len(text), _LONG))
        return sum(len(normalizer.normalize_str(piece)) for piece in pieces) <= MAX_BYTES


_cutter = functools.lru_cache(maxsize=8)(_TextCutter)


def _treats_words_alone(tokenizer: Any) -> bool:
    added = (token.content for token in tokenizer.get_added_tokens_decoder().values())
    if any(re.search(rf"\S{_SEPARATORS}", unicodedata.normalize("NFKC", token)) for token in added):
        return False  # A token of several words could lie across a cut.
    stages = [stage for stage in (tokenizer.normalizer, tokenizer.pre_tokenizer) if stage is not None]
    return tokenizer.pre_tokenizer is not None and all(
        _is_local(json.loads(s.__getstate__())) for s in stages
    )


def _is_local(stage: dict[str, Any]) -> bool:
    if stage["type"] == "Sequence":
        return all(map(_is_local, stage.get("normalizers") or stage.get("pretokenizers") or ()))
    if stage["type"] in ("Replace", "Split"):
        return set(stage["pattern"].values()) <= _LOCAL_PATTERNS
    return stage["type"] in _LOCAL_KINDS
