"""The page of a batch job's report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...profiles.drift import USUAL_LIMIT
from ..findings import PastRun, RunFindings
from ..wording import counted, duration, listed, number, percent, shortened, when
from .charts import stacked_bar, trend
from .features import profile_sections
from .layout import Page, PageVerdict, causes_table, folded, key_figure, key_figures, notes_section, section
from .markup import Markup, div, joined, span, table, tag

_COLUMNS_IN_A_FILE, _COLUMNS_IN_A_NOTEBOOK = (20, 5000), (6, 60)
"""How many columns get a histogram, and how many more are listed."""
_RUNS_IN_A_NOTEBOOK = 9
_PHASES = {"load": "Loading the model", "decode": "Decoding the inputs", "model": "Running the model"}


def run_page(run: RunFindings, is_brief: bool = False) -> Page:
    about = ["Scoring run", when(run.ended)]
    about += [f"model {shortened(run.model_version)}"] if run.model_version else []
    content = [
        _figures(run),
        profile_sections(run, *(_COLUMNS_IN_A_NOTEBOOK if is_brief else _COLUMNS_IN_A_FILE)),
        section("Failures by cause", causes_table(run.errors, run.failed)) if run.failed else None,
        _recent_runs(run, run.history[-_RUNS_IN_A_NOTEBOOK:] if is_brief else run.history)
        if run.history
        else None,
        _usage(run) if run.usage else None,
        div("pair", _time(run) if any(run.time_split.values()) else None, notes_section(_notes(run))),
    ]
    return Page(verdict_of(run), about, content)


def verdict_of(run: RunFindings) -> PageVerdict:
    concerns = _concerns(run)
    if run.refusal:
        found = f" {_sentence(listed(concerns))}" if concerns else ""
        return PageVerdict("stopped", f"Nothing was published.{found}", f"Refused: {run.refusal}")
    if run.shifts:
        unchecked = None
    elif run.profile is None:
        unchecked = "no profile was taken, so drift was not checked"
    elif run.baseline is None:
        unchecked = "there was no baseline, so drift was not checked"
    else:
        unchecked = f"no column could be compared with {run.baseline_name}, so drift was not checked"
    if concerns:
        detail = unchecked and _sentence(unchecked)
        return PageVerdict("warning", f"Needs attention: {listed(concerns)}.", detail)
    scored = "no row failed" if run.rows else "there was no row to score"
    if unchecked:
        return PageVerdict("neutral", f"{scored.capitalize()}, {'but' if run.rows else 'and'} {unchecked}.")
    is_allowed = any(each.is_beyond_chance and each.psi > USUAL_LIMIT for each in run.shifts)
    drift = f"no column has drifted from {run.baseline_name}" + " by more than max_drift allows" * is_allowed
    return PageVerdict("good", f"Nothing needs attention: {scored}, and {drift}.")


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _concerns(run: RunFindings) -> list[str]:
    output, found = run.profile.output if run.profile else None, []
    inputs = [each.column for each in run.drifted if each.column != output]
    moved = ["the scores"] * (len(inputs) < len(run.drifted))
    moved += [counted(len(inputs), "column")] if inputs else []
    if moved:
        found.append(f"{listed(moved)} drifted")
    if run.failed:
        found.append(f"{counted(run.failed, 'row')} failed")
    if run.profile and run.profile.not_finite:
        found.append(f"{counted(run.profile.not_finite, 'prediction is', 'predictions are')} NaN or infinite")
    # Rows that had an answer already have no examples. Those that could not be read do.
    if unread := sum(each.count for each in run.left_out if each.unit == "rows" and each.examples):
        found.append(f"{counted(unread, 'row was', 'rows were')} left out")
    if unknown := run.profile.with_unknown_categories if run.profile else ():
        found.append(f"{counted(len(unknown), 'column has', 'columns have')} unknown categories")
    earlier = run.history[-1].model_version if run.history else None
    if run.model_change or run.replaced or (earlier and run.model_version and earlier != run.model_version):
        found.append("the model has changed")
    if run.cut_texts:
        found.append(f"{counted(run.cut_texts, 'text was', 'texts were')} cut")
    return found


def _figures(run: RunFindings) -> Markup:
    skipped = f"{run.skipped:,} skipped" if run.skipped else f"of {run.rows:,}"
    share = f"{percent(run.failed / run.rows)} of the rows" if run.rows else None
    figures = [
        key_figure("Rows scored", f"{run.rows - run.failed:,}", skipped),
        key_figure("Rows failed", f"{run.failed:,}", share, bool(run.failed)),
    ]
    if run.shifts:
        has_scores = run.profile and run.profile.output in run.drift
        largest, among = run.shifts[0], f"of {len(run.drift):,}" + ", counting the scores" * bool(has_scores)
        chance = ", may be chance" * largest.is_large_by_chance
        figures += [
            key_figure("Columns drifted", f"{len(run.drifted):,}", among, bool(run.drifted)),
            key_figure("Largest PSI", f"{largest.psi:.2f}", shortened(largest.column, 40) + chance),
        ]
    if run.moved and run.moved.rows:
        figures.append(
            key_figure("Answers changed", percent(run.moved.changed / run.moved.rows), "by the new model")
        )
    return key_figures(
        [*figures, key_figure("Time", duration(run.seconds), f"{run.rows_per_second:,.0f} rows/s")]
    )


def _time(run: RunFindings) -> Markup:
    phases = [(_PHASES.get(name, name), seconds) for name, seconds in run.time_split.items()]
    total = sum(seconds for _, seconds in phases)
    bar = stacked_bar(
        [(f"{name}: {duration(seconds)}", seconds) for name, seconds in phases], "Time by phase"
    )
    rows = (
        [joined(span(f"key part{at}"), name), duration(seconds), percent(seconds / total)]
        for at, (name, seconds) in enumerate(phases)
    )
    lead = "Summed over all workers. Spark's own reading and writing is not in it."
    return section(
        "Where the time went", bar, table(["Phase", "Time", "Share"], rows, "- num num"), lead=lead
    )


def _usage(run: RunFindings) -> Markup:
    names = {
        "input_tokens": "Tokens in", "output_tokens": "Tokens out", "requests": "Requests",
        "retries": "Retries among them", "cached": "Rows from the cache",
    }  # fmt: skip
    shown = {name: count for name, count in run.usage.items() if count or not name.endswith("tokens")}
    return section(
        "Usage", key_figures(key_figure(names.get(name, name), f"{count:,}") for name, count in shown.items())
    )


def _recent_runs(run: RunFindings, earlier: Sequence[PastRun]) -> Markup:
    runs = [*earlier, run.as_past()]
    measures: list[tuple[str, list[float | None], Callable[[float], str]]] = [
        ("Rows", [each.rows for each in runs], "{:,.0f}".format),
        ("Failed", [each.failed / each.rows if each.rows else 0 for each in runs], percent),
        ("Largest PSI", [each.drift for each in runs], "{:.2f}".format),
        ("Median score", [each.median for each in runs], number),
        ("Time", [each.seconds for each in runs], duration),
    ]
    charts, head, columns = [], [], []
    for name, values, written in measures:
        if known := [value for value in values if value is not None]:
            texts = ["none" if value is None else written(value) for value in values]
            points = [
                (f"{when(each.ended)}: {text}", value)
                for each, text, value in zip(runs, texts, values, strict=True)
            ]
            extent = " to ".join(dict.fromkeys([written(min(known)), written(max(known))]))
            charts.append(
                key_figure(name, texts[-1], extent, chart=trend(points, f"{name} in recent runs: {extent}"))
            )
            head.append(name)
            columns.append(texts)

    def version(past: PastRun) -> Markup:
        return tag("code", shortened(past.model_version or "", 40))

    rows = [[when(each.ended), version(each), *texts] for each, *texts in zip(runs, *columns, strict=True)]
    every_run = table(["Ended", "Model", *head], reversed(rows), "fit text" + " num" * len(head))
    lead = f"This run, in blue, after the {counted(len(earlier), 'run')} before it."
    return section(
        "Recent runs", key_figures(charts, "trends"), folded("Each run's figures", every_run), lead=lead
    )


def _notes(run: RunFindings) -> list[str]:
    notes = [*run.row_notes(), *run.answer_notes(), *run.sample_notes(), *run.text_notes()]
    if run.profile and run.baseline and run.shifts:
        for own, other, how in (
            (run.profile, run.baseline, "the baseline"),
            (run.baseline, run.profile, "this run"),
        ):
            names = [name for name in own.columns if name not in other.columns and name != own.output]
            if (
                names and len(own.columns) + len(other.columns) > 4
            ):  # A lone input is compared under any name.
                some = ", ".join(shortened(name) for name in names[:10]) + ", ..." * (len(names) > 10)
                notes.append(f"{counted(len(names), 'column is', 'columns are')} not in {how}: {some}")
    has_others = run.replaced or set(run.versions) - {run.model_version}
    return notes + run.version_notes() if has_others else notes
