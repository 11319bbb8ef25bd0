"""A sweep's results as Markdown, CSV and HTML."""

import csv
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from barreleye.files import write_file
from barreleye.reports.page import write_report
from barreleye.structures import Dataset
from barreleye.sweeps.cache import compute_code_digest
from barreleye.sweeps.grid import Cell, Grid, matches_row

Result = Mapping[str, Any]  # values by metric, or an `error`


class Statistic(NamedTuple):
    """Over seeds. `std` is None for a single seed."""

    mean: float | None
    std: float | None
    published: float | None


class Row(NamedTuple):
    labels: tuple[str, ...]
    seed_count: int
    statistics: dict[str, Statistic]
    note: str


def summarize_results(grid: Grid, results: Sequence[tuple[Cell, Result]]) -> list[Row]:
    rows = []
    for index, labels in enumerate(grid.get_rows()):
        seeds = [(cell, result) for cell, result in results if cell.row == labels]
        completed = [result for _, result in seeds if "error" not in result]
        by_metric = {}
        for metric in grid.metrics:
            values = [result[metric] for result in completed if result[metric] is not None]
            by_metric[str(metric)] = Statistic(
                statistics.fmean(values) if values else None,
                statistics.stdev(values) if len(values) > 1 else None,
                grid.published[metric][index] if metric in grid.published else None,
            )
        notes = [note for name, note in grid.notes.items() if matches_row(name, labels)]
        cell = seeds[0][0]
        if cell.recipe.init == "random":
            notes.append("random weights instead of pretrained ones")
        if "model" in cell.changes:
            notes.append(f"replaced by {cell.recipe.model}")
        notes += dict.fromkeys(result["error"] for _, result in seeds if "error" in result)
        rows.append(Row(labels, len(completed), by_metric, "; ".join(notes)))
    return rows


def write_tables(
    directory: Path,
    stem: str,
    grid: Grid,
    rows: Sequence[Row],
    cells: Sequence[Cell],
    train: Dataset,
    val: Dataset,
) -> str:
    """Write report.html, and `stem` as .md and .csv. Return the Markdown."""
    method = (
        f"Mean ± standard deviation over seeds, for the last weights. Trained on {len(train)} "
        f"images of {train.path.name}, and scored on {len(val)} held out from model selection. "
        f"Code {compute_code_digest()}."
    )
    if changed_keys := sorted({key for cell in cells for key in cell.changes}):
        method += f" Changed from the grid: {', '.join(changed_keys)}."
    text, title = format_markdown(grid, rows, method), grid.title or "Sweep"
    write_report(directory / "report.html", title, table=format_cells(grid, rows), subtitle=method)
    write_file(directory / f"{stem}.md", text)
    write_file(directory / f"{stem}.csv", format_csv(grid, rows))
    return text


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 or value == 0 else f"{value:.4f}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def format_cells(grid: Grid, rows: Sequence[Row]) -> list[list[str]]:
    """Return the header and the rows as text."""
    header = [*grid.axes, "seeds"]
    for metric in grid.metrics:
        header += [metric, "published"] if metric in grid.published else [metric]
    lines = [[*header, "note"]]
    for row in rows:
        line = [*row.labels, str(row.seed_count)]
        for name, (mean, std, published) in row.statistics.items():
            line.append(_format_number(mean) + ("" if std is None else f" ± {_format_number(std)}"))
            line += [_format_number(published)] if name in grid.published else []
        lines.append([*line, row.note])
    return lines


def format_markdown(grid: Grid, rows: Sequence[Row], method: str) -> str:
    lines = format_cells(grid, rows)
    lines.insert(1, ["---"] * len(lines[0]))
    table = "\n".join(f"| {' | '.join(map(_escape_markdown, line))} |" for line in lines)
    return f"# {_escape_markdown(grid.title or 'Sweep')}\n\n{table}\n\n{_escape_markdown(method)}\n"


def _escape_csv(text: str) -> str:
    """A stdsheet would evaluate a cell that starts like a formula."""
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") else text


def format_csv(grid: Grid, rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    columns = [
        f"{metric} {part}" for metric in grid.metrics for part in ("mean", "spread", "published")
    ]
    writer.writerow([*map(_escape_csv, grid.axes), "seeds", *columns, "note"])
    for row in rows:
        numbers = [number for values in row.statistics.values() for number in values]
        writer.writerow(
            [*map(_escape_csv, row.labels), row.seed_count, *numbers, _escape_csv(row.note)]
        )
    return text.getvalue()
