"""Numbers as spreadsheets spell them, read a column at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

_OTHER_MARK = {".": ",", ",": "."}
_SPACES = " '\u2019\u00a0\u202f"
_INTEGER = r"^-?\d+$"
_FEWEST_WITNESSES = 3


@dataclass(frozen=True)
class Notation:
    decimal: str = "."
    grouped: bool = True
    """Whether the other mark may group thousands."""

    @property
    def pattern(self) -> str:
        groups = _SPACES + (_OTHER_MARK[self.decimal] if self.grouped else "")
        whole = rf"(\d+|[1-9]\d{{0,2}}([{groups}]\d{{3}})+)"
        return rf"^-?(({whole}([{self.decimal}]\d*)?|[{self.decimal}]\d+)(e[+-]?\d+)?|nan|inf|infinity)$"

    def plain(self, cells: pa.Array) -> pa.Array:
        """Tidied cells spelt as Python spells numbers, null where they are none."""
        valid = pc.if_else(pc.match_substring_regex(cells, self.pattern), cells, None)
        bare = pc.replace_substring_regex(valid, f"[{_SPACES}{_OTHER_MARK[self.decimal]}]", "")
        return pc.replace_substring(bare, ",", ".")


def tidy(cells: pa.Array) -> pa.Array:
    """Null where blank."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    for spelling, meaning in ((r"^\+", ""), ("^\u2212", "-"), ("^true$", "1"), ("^false$", "0")):
        cells = pc.replace_substring_regex(cells, spelling, meaning)
    return pc.if_else(pc.equal(cells, ""), None, cells)


def are_int64(cells: pa.Array, pattern: str = _INTEGER) -> bool:
    if not all_match(cells, pattern):
        return False
    try:
        cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


def all_match(cells: pa.Array, pattern: str) -> bool:
    return pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py()


def _count(flags: pa.Array) -> int:
    """Not ``true_count``, which can end the process in pyarrow 15."""
    return pc.sum(flags, min_count=0).as_py()


@dataclass
class Spelling:
    """What one column of one file shows about its numbers."""

    filled: int = 0
    numbers: int = 0
    missing: int = 0
    """Cells such as NA, which pandas reads as a missing value. NaN is among the numbers instead."""
    truths: int = 0
    """Cells that say true or false."""
    padded: int = 0
    """Cells such as 007, which are codes unless the model asks for a number."""
    witnesses: Counter[str] = field(default_factory=Counter)
    """By decimal mark: the cells that are numbers only with that one, such as 0,5."""
    ambiguous: Counter[str] = field(default_factory=Counter)
    """By the mark in them: the cells that may have decimals or thousands, such as 1,234."""
    first_ambiguous: tuple[int, str] | None = None
    """Its line and text."""
    fractional_under: frozenset[str] = frozenset()
    """The decimal marks under which the numbers are not all int64."""

    def add(self, cells: pa.Array, lines: list[int], missing: Collection[str]) -> None:
        self.truths += _count(pc.match_substring_regex(cells, r"(?i)^\s*(true|false)\s*$"))
        is_missing, cells = pc.is_in(cells, pa.array(sorted(missing), pa.string())), tidy(cells)
        plain = {mark: Notation(mark).plain(cells) for mark in _OTHER_MARK}
        point, comma = plain["."].is_valid(), plain[","].is_valid()
        self.filled += len(cells) - cells.null_count
        self.numbers += _count(pc.or_(point, comma))
        self.missing += _count(pc.and_not(is_missing, pc.or_(point, comma)))
        self.padded += _count(pc.match_substring_regex(cells, r"^0\d"))
        self.witnesses.update({".": _count(pc.and_not(point, comma)), ",": _count(pc.and_not(comma, point))})
        self.fractional_under |= {mark for mark, numbers in plain.items() if not are_int64(numbers)}
        differs = pc.not_equal(plain["."], plain[","])
        if (first := pc.index(differs, True).as_py()) >= 0:
            self.first_ambiguous = self.first_ambiguous or (lines[first], cells[first].as_py())
            for mark in _OTHER_MARK:
                self.ambiguous[mark] += _count(pc.match_substring(cells.filter(differs), mark))


def shown_notation(witnesses: Counter[str], ambiguous: Counter[str], delimiter: str) -> Notation | None:
    """None where an ambiguous cell would get its value from a few other cells, which may be slips."""
    mark = "," if witnesses[","] > witnesses["."] else "."
    other = _OTHER_MARK[mark]
    support, against = witnesses[mark], witnesses[other]
    is_usual = mark == "." and delimiter != ";"
    is_shown = support >= max(_FEWEST_WITNESSES, 10 * against, ambiguous[mark] / 20)
    if ambiguous[mark] and not (is_usual or is_shown):
        return None
    # Thousands take more proof, and a bare 1.125 between commas never has any.
    is_proven = is_shown and mark != delimiter
    if ambiguous[other] > support or (ambiguous[other] and not against and not is_proven):
        return None
    return Notation(mark, grouped=bool(support) and not against)
