"""The report that a batch job returns, and its forms as text and JSON. This file does not import Spark."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..core.errors import printable
from ..core.tally import PHASES, USAGE, Tally, plain_key
from .findings import LeftOut, PastRun, RunFindings
from .pages.layout import Page
from .pages.run import run_page, verdict_of
from .saving import Presentable

__all__ = ["REPORT_VERSION", "LeftOut", "PastRun", "Report", "error_lines", "report_of", "totals_line"]

REPORT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report(RunFindings, Presentable):
    """What ``Scorer.run`` did. Print it, leave it as a notebook cell's last line, or ``save`` it as HTML or JSON.

    Attributes:
        rows, failed: The rows that this run gave to the model, and those of them that got an error.
        errors: The commonest causes, each with its ``stage``, ``message``, ``rows`` and a few ``keys``.
        skipped, left_out: The number of rows that were not scored, and each ``reason`` for that with its ``count``.
        seconds, rows_per_second, time_split: The run's time and rate, and the workers' seconds by phase.
        model_version, versions: This run's version, and the output's rows by version.
        new, changed, updated, deleted: With a key, the rows in which the input differed from the output. An updated
            row differed only in kept columns.
        replaced, moved: The rows that another version had answered, and how far their answers moved.
        model_change: Why every row was scored, if the model changed under its version.
        drift, drifted: Each column's PSI against the baseline, and the columns that moved by more than chance.
        unknown_categories: The commonest values that the model's encoders were not fitted on.
        history: The output's recent runs.
        usage: For a costly model, ``input_tokens``, ``output_tokens``, ``requests``, ``retries`` and ``cached``.
        cut_texts, guarded: The texts that were cut to fit the model, and the CSV cells that were kept from running.

    On the page, grey is the baseline and blue is this run. The histograms are estimates from the profile. The page
    needs no network and has no script. It shows the messages and keys of a few failed rows, so mind who gets it.
    """

    @property
    def verdict(self) -> str:
        """One sentence that says whether anything needs attention. It is the first line of the report's page."""
        return verdict_of(self).sentence

    def to_dict(self) -> dict[str, Any]:
        """The report in plain values, for ``json.dumps``. A row's key becomes text if JSON has no type for it."""
        errors = [dataclasses.asdict(each) | {"keys": plain_key(each.keys)} for each in self.errors]
        left_out = [dataclasses.asdict(each) for each in self.left_out]
        plain = {name: value for name, value in vars(self).items() if name not in ("baseline", "shifts")}
        return {"version": REPORT_VERSION} | plain | {
            "errors": errors, "left_out": left_out, "skipped": self.skipped, "rows_per_second": self.rows_per_second,
            "drift": self.drift, "drifted": [each.column for each in self.drifted],
            "unknown_categories": [each._asdict() for each in self.unknown_categories],
            "moved": self.moved and dataclasses.asdict(self.moved), "history": [run._asdict() for run in self.history],
            "profile": self.profile and self.profile.to_dict(),
        }  # fmt: skip

    def __repr__(self) -> str:
        return "\n".join([totals_line(self), *error_lines(self), *self._notes()])

    def _page(self, is_brief: bool = False) -> Page:
        return run_page(self, is_brief)

    def _notes(self) -> list[str]:
        notes = [*self.row_notes(), *self.answer_notes(), *self._drift_notes(), *self.text_notes()]
        if self.usage:
            tokens = "{input_tokens:,} tokens in and {output_tokens:,} out, " * bool(
                self.usage["input_tokens"]
            )
            calls = "{requests:,} requests, of which {retries:,} were retries; {cached:,} rows from the cache"
            notes.append(f"Usage: {tokens}{calls}".format(**self.usage))
        if self.time_split:
            split = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in self.time_split.items())
            notes.append(f"Time in all workers: {split}")
        return notes + self.version_notes()

    def _drift_notes(self) -> list[str]:
        notes = []
        if self.drifted:
            more = f", and {len(self.drifted) - 5:,} more" * (len(self.drifted) > 5)
            notes.append(
                f"Drift from {self.baseline_name}, as PSI: {', '.join(map(str, self.drifted[:5]))}{more}"
            )
        elif self.shifts:
            largest = self.shifts[0]
            chance = ", which may be chance" * largest.is_large_by_chance
            notes.append(f"No drift from {self.baseline_name}; the largest PSI is {largest}{chance}")
        notes += self.sample_notes()
        for feature in self.profile.with_unknown_categories[:5] if self.profile else ():
            examples = f": {'; '.join(map(str, feature.unknown[:3]))}" * bool(feature.unknown)
            column = printable(repr(feature.column))
            notes.append(
                f"Rows whose {column} the model was not fitted on: {feature.unknown_rows:,}{examples}"
            )
        return notes


def report_of(tally: Tally, **fields: Any) -> Report:
    """A report on the rows that ``tally`` counts. ``fields`` are the report's other fields."""
    time_split = {phase: tally.counts[phase] or 0.0 for phase in PHASES if phase in tally.counts}
    fields |= {name: tally.counts[name] for name in ("guarded", "cut_texts")}
    if any(tally.counts[name] for name in USAGE):
        fields["usage"] = {name: tally.counts[name] for name in USAGE}
    return Report(tally.rows, tally.failed, errors=tally.causes, time_split=time_split, **fields)


def totals_line(report: Report) -> str:
    return (
        f"Scored {report.rows - report.failed:,} of {report.rows:,} rows in {report.seconds:.1f} s "
        f"({report.rows_per_second:,.0f} rows/s); {report.failed:,} failed"
    )


def error_lines(report: Report) -> list[str]:
    return [f"{count:>9,}  {cause}" for count, cause in _error_counts(report)]


def _error_counts(report: Report) -> list[tuple[int, str]]:
    others = report.failed - sum(each.rows for each in report.errors)
    return [(each.rows, str(each)) for each in report.errors] + [(others, "of other kinds")] * bool(others)
