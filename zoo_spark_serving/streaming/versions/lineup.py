"""Which versions serve, and how a checkpoint records that."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ...storage.local_folders import ScratchFolder
from .vetting import Vetted

ANSWERS_THAT_PROVE, MISSES_THAT_CONDEMN = 10, 20


@dataclass(frozen=True)
class VersionCopy:
    """A version as it was when checked."""

    entry: str
    """Its name in the folder of versions."""
    copy: str
    """Its folder among the checkpoint's copies."""
    fingerprint: str

    def is_of(self, entry: str, fingerprint: str) -> bool:
        return (self.entry, self.fingerprint) == (entry, fingerprint)


@dataclass(eq=False)
class Version:
    stored: VersionCopy
    model: Vetted
    staged: ScratchFolder
    """The model may map these files, so they stay for as long as it does."""
    is_resumed: bool = False
    """It served before this start, with what success nobody knows."""
    answered: int = 0
    missed: int = 0
    """Messages that it failed and the last good version answered."""

    @property
    def is_on_trial(self) -> bool:
        return self.answered < ANSWERS_THAT_PROVE

    @property
    def has_failed_its_trial(self) -> bool:
        return self.missed >= MISSES_THAT_CONDEMN


@dataclass(frozen=True)
class Lineup:
    """One version, or a canary's two in the order of their names."""

    versions: tuple[Version, ...]
    shares: tuple[float, ...] = (1.0,)

    @property
    def name(self) -> str:
        if len(self.versions) == 1:
            return self.versions[0].model.name
        pairs = zip(self.versions, self.shares, strict=True)
        return " and ".join(f"{version.model.name} ({100 * share:.4g}%)" for version, share in pairs)


@dataclass(frozen=True)
class Pin:
    """What scores every batch from ``first_batch`` on. Spark replays at most the latest, so one pin is enough."""

    first_batch: int
    serving: list[VersionCopy]
    shares: list[float]
    last_good: VersionCopy | None = None
    rolled_back: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each entry that failed on real messages."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Pin:
        if record["format"] == 1:
            only = VersionCopy(record["entry"], record["copy"], record["fingerprint"])
            return cls(record["first_batch"], [only], [1.0])
        serving = [VersionCopy(**each) for each in record["serving"]]
        last_good = record["last_good"] and VersionCopy(**record["last_good"])
        return cls(record["first_batch"], serving, record["shares"], last_good, record["rolled_back"])

    def to_record(self) -> dict[str, Any]:
        return asdict(self)
