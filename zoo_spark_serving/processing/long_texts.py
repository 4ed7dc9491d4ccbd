"""Cutting a long text before it is tokenized, without changing the tokens that are kept.

A tokenizer spends some hundred bytes on each byte of a text, even on the part that it then cuts off. Most first
split a text into words and treat each word alone, so what lies well past the last word kept can be left out.
"""

from __future__ import annotations

import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from ..core.errors import InputError, require

MAX_BYTES = 2**20
"""The most of one text that is tokenized."""

LONG_TEXT_ADVICE = '. To cut it or to read it in pieces, pass zs.Model(model, long_text="cut") or "chunk"'
_MAX_PAIR_TOKENS = 2**19
_LONG = 2**15  # characters
_WORTH_CUTTING = 32  # characters for each token that is kept
_DOUBTFUL_WORDS = 2  # Those next to a cut may be tokenized otherwise in the whole text.
_SEPARATORS = r"[\s,\uff0c\u3002]"  # with the Chinese comma and full stop
_WORD_END = re.compile(rf"(?<=[^\W_]){_SEPARATORS}")

# Normalizers and pre-tokenizers that look no further than the word they are in.
_LOCAL_KINDS = {
    "BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Prepend", "Strip",
    "StripAccents", "BertPreTokenizer", "ByteLevel", "CharDelimiterSplit", "Digits", "Metaspace", "Punctuation",
    "Whitespace", "WhitespaceSplit",
}  # fmt: skip
_LOCAL_PATTERNS = {" ", " {2,}", r"\s+", "``", "''"} | {
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}", r"\p{N}{1,3}")  # Qwen's and Llama 3's
}


def is_long(parts: Sequence[str], max_length: int | None) -> bool:
    if sum(map(len, parts)) > min(_WORTH_CUTTING * (max_length or _LONG), _LONG):
        return True
    if max_length is None or len(parts) == 1:
        return False
    # At worst, each byte is a token.
    return 4 * math.prod(len(part.encode()) for part in parts) > _MAX_PAIR_TOKENS * max_length


def shortened(
    definition: str, parts: Sequence[str], max_length: int | None, truncate: bool
) -> tuple[str, ...]:
    """A text or pair for which the tokenizer gives the same tokens as for ``parts``, in bounded memory."""
    cutter = _cutter(definition)
    if max_length is None:
        return tuple(map(cutter.whole, parts))
    if truncate and len(parts) == 2:
        return _shortened_pair(cutter, parts, max_length)
    kept = tuple(cutter.keep(part, max_length) for part in parts)
    if not truncate and kept != tuple(parts):
        raise InputError(
            f"expected a text of at most {max_length} tokens, got more in {sum(map(len, parts)):,} characters"
            + LONG_TEXT_ADVICE
        )
    return kept


def pieces_of(definition: str, text: str, max_length: int | None) -> list[tuple[int, int]]:
    """The start and end of each piece, in characters. Together they are the whole text."""
    return _cutter(definition).spans(text, max_length) if max_length else [(0, len(text))]


def _shortened_pair(cutter: _Cutter, pair: Sequence[str], max_length: int) -> tuple[str, ...]:
    """The text with more tokens must stay so: where both are cut, it keeps the odd token."""
    texts, counts = list(pair), [0, 0]
    small, large = (0, 1) if len(pair[0]) <= len(pair[1]) else (1, 0)
    counts[small] = cutter.count(cutter.whole(texts[small]))
    texts[large] = cutter.keep(texts[large], max(counts[small], max_length))
    counts[large] = cutter.count(texts[large])

    fewer, more = (0, 1) if counts[0] <= counts[1] else (1, 0)
    head = cutter.keep(texts[fewer], max_length)
    if (count := cutter.count(head)) < counts[fewer]:
        texts[fewer], counts[fewer] = head, count
        texts[more] = cutter.keep(texts[more], max(count, max_length))
        counts[more] = cutter.count(texts[more])
    if cutter.pieces(counts, max_length) * max_length > max(_MAX_PAIR_TOKENS, 32 * max_length):
        raise InputError(
            f"expected a pair of texts that can be cut between words to {max_length} tokens, got texts of "
            f"{len(pair[0]):,} and {len(pair[1]):,} characters that cannot"
        )
    return tuple(texts)


class _Cutter:
    def __init__(self, definition: str) -> None:
        self._tokenizer = require("tokenizers", "hf").Tokenizer.from_str(definition)
        truncation = self._tokenizer.truncation or {}
        self._keeps_end = truncation.get("direction") == "left"
        self._cuts_both = truncation.get("strategy") == "longest_first"
        self._tokenizer.no_truncation()
        self._can_cut = _treats_words_alone(self._tokenizer)

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def spans(self, text: str, max_length: int) -> list[tuple[int, int]]:
        encoding = self._tokenizer.encode(self.whole(text), add_special_tokens=False)
        offsets, words = encoding.offsets, encoding.word_ids
        room, spans, first, start = max_length - self._tokenizer.num_special_tokens_to_add(False), [], 0, 0
        while True:
            last = first + room
            # A piece may be tokenized otherwise than it was within the text, so each is counted by itself.
            while last > first + 1:
                splits_a_word = last < len(offsets) and words[last] == words[last - 1] != words[first]
                if not splits_a_word and self.count(text[start : _end_before(offsets, last, text)]) <= room:
                    break
                last -= 1
            spans.append((start, start := _end_before(offsets, last, text)))
            if (first := last) >= len(offsets):
                return spans

    def pieces(self, counts: Sequence[int], max_length: int) -> int:
        """For a pair, the tokenizer combines every piece that it cuts of one text with every piece of the other."""
        room = max_length - self._tokenizer.num_special_tokens_to_add(True)
        fewer, more = sorted(counts)
        kept = max(min(fewer, room // 2) if self._cuts_both else fewer, 1)
        return max(math.ceil(fewer / kept), 1) * math.ceil(more / max(room - kept, 1))

    def keep(self, text: str, tokens: int) -> str:
        """The side of the text that truncation keeps, with more than ``tokens`` sure tokens; or all of it."""
        for part in self._growing_parts(text, tokens):
            if self._fits(part) and self._sure_tokens(part) > tokens:
                return part
        return self.whole(text)

    def whole(self, text: str) -> str:
        if not self._fits(text):
            raise InputError(
                f"expected a text of at most {MAX_BYTES:,} bytes, or one that max_length lets the tokenizer "
                f"cut between words, got one of {len(text):,} characters"
            )
        return text

    def _growing_parts(self, text: str, size: int) -> Iterator[str]:
        while self._can_cut and size < min(len(text), MAX_BYTES):
            start = max(len(text) - 2 * size, 0) if self._keeps_end else size
            if end := _WORD_END.search(text, start, start + size):
                yield text[end.start() :] if self._keeps_end else text[: end.start()]
            size *= 2

    def _sure_tokens(self, part: str) -> int:
        words = self._tokenizer.encode(part, add_special_tokens=False).word_ids
        from_the_cut = dict.fromkeys(words if self._keeps_end else reversed(words))
        doubtful = list(from_the_cut)[:_DOUBTFUL_WORDS]
        return sum(word not in doubtful for word in words)

    def _fits(self, text: str) -> bool:
        if len(text) > MAX_BYTES or len(text.encode()) > MAX_BYTES:
            return False
        if text.isascii() or (normalizer := self._tokenizer.normalizer) is None:
            return True
        # Normalizing can turn one character into eighteen.
        pieces = (text[start : start + _LONG] for start in range(0, len(text), _LONG))
        return sum(len(normalizer.normalize_str(piece)) for piece in pieces) <= MAX_BYTES


def _end_before(offsets: Sequence[tuple[int, int]], token: int, text: str) -> int:
    return offsets[token][0] if token < len(offsets) else len(text)


_cutter = functools.lru_cache(maxsize=8)(_Cutter)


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
