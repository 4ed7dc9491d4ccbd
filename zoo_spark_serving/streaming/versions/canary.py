"""Sharing a batch between two versions, by message key."""

from __future__ import annotations

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from ..base import Messages
from .lineup import Lineup, Version

# Changing either would move keys between the versions of running canaries.
_SALT, _BUCKETS = "canary", 1_000_000


def rows_by_version(batch: DataFrame, messages: Messages, lineup: Lineup) -> list[tuple[Version, DataFrame]]:
    """The first version has the low buckets, so a key that has moved to a growing share stays there."""
    if len(lineup.versions) == 1:
        return [(lineup.versions[0], batch)]
    bucket = F.pmod(F.xxhash64(F.lit(_SALT), messages.key_or_place()), F.lit(_BUCKETS))
    is_first = bucket < round(lineup.shares[0] * _BUCKETS)
    return list(zip(lineup.versions, (batch.where(is_first), batch.where(~is_first)), strict=True))
