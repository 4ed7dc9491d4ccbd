"""The file beside an output's rows that holds the last run's profile, and a line for each of the recent runs."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass

from ..core.config import take_version
from ..core.errors import ConfigError, describe, without_secrets
from ..profiles.summary import FEWEST_VALUES, Profile
from ..reports.run import PastRun, Report
from ..storage.hadoop import HadoopLocation

log = logging.getLogger(__name__)

HISTORY_VERSION = 1
_RUNS_KEPT = 30


@dataclass(frozen=True)
class History:
    profile: Profile | None = None
    runs: tuple[PastRun, ...] = ()

    @classmethod
    def read(cls, file: HadoopLocation) -> History:
        """Raises ``ConfigError`` for a file that is damaged, or is from a later release."""
        if not file.exists():
            return cls()
        name = without_secrets(str(file))
        try:
            stored = dict(json.loads(file.read_text()))
            take_version(stored, HISTORY_VERSION, name, "profiles")
            profile = stored["profile"] and Profile.from_dict(stored["profile"], name)
            return cls(
                profile, tuple(PastRun(*(run[key] for key in PastRun._fields)) for run in stored["runs"])
            )
        except ConfigError:
            raise
        except Exception as error:  # Hadoop has an error of its own for a file that was edited.
            raise ConfigError(
                f"{name} is damaged ({describe(error):.200}); delete it to start afresh"
            ) from None

    def after(self, report: Report) -> History:
        """A run of a few rows leaves the older profile, since the next run would have nothing to compare with."""
        is_usable = report.profile is not None and report.profile.rows >= FEWEST_VALUES
        return History(
            report.profile if is_usable else self.profile, (*self.runs, report.as_past())[-_RUNS_KEPT:]
        )

    def write(self, file: HadoopLocation) -> None:
        """The rows are published by now, so a failure here is only logged."""
        runs = [run._asdict() for run in self.runs]
        stored = {
            "version": HISTORY_VERSION,
            "runs": runs,
            "profile": self.profile and self.profile.to_dict(),
        }
        try:
            file.delete()
            file.create(json.dumps(stored).encode())
            file.beside(f".{file.name}.crc").delete()
        except Exception as error:
            log.warning("the profile was not stored, so the next run has no baseline: %s", describe(error))
