"""Print evaluation metrics and dataset statistics to the terminal."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from barreleye.errors import format_list

_COLUMNS = {
    "ap50": "AP50",
    "ap": "AP50:95",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}


def _format_metric(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print the `metrics` that `evaluate` returns, as a table for boxes and one for polygons."""
    console = Console(highlight=False, markup=False)
    for shape in ("box", "polygon"):
        if (shape_metrics := metrics[shape]) is None:
            console.print("No polygon metrics: no frame has a polygon for each of its objects.")
            continue
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        table.add_column(f"{shape}, {shape_metrics['frames']} frames")
        for heading in ("objects", *_COLUMNS.values()):
            table.add_column(heading, justify="right")
        size_rows = [(f"({name})", row) for name, row in shape_metrics["by_size"].items()]
        for name, row in [("all", shape_metrics), *shape_metrics["by_class"].items(), *size_rows]:
            cells = (_format_metric(row[key]) if key in row else "" for key in _COLUMNS)
            table.add_row(Text(name), str(row.get("objects", "")), *cells)
        console.print(table)
        console.print(
            f"Precision, recall and F1 at conf {shape_metrics['conf']:.2f}. "
            f"Mean IoU {_format_metric(shape_metrics['mean_iou'])}; "
            f"paper_miou {_format_metric(shape_metrics['paper_miou'])}.\n"
        )
    if aicity := metrics.get("aicity"):
        console.print(
            f"AI City F1 {aicity['f1']:.4f} with all detections; "
            f"{aicity['best_f1']:.4f} at conf >= {aicity['best_conf']:.3f}."
        )
    if baseline := metrics.get("against"):
        for shape, difference in baseline["difference"].items():
            if difference:
                console.print(
                    f"{shape} AP50 minus the other model's "
                    f"{_format_metric(baseline[shape]['ap50'])}: {difference['ap50']:+.3f} "
                    f"(95% interval {difference['low']:+.3f} to {difference['high']:+.3f})"
                )


def print_dataset_statistics(statistics: dict[str, Any], output_directory: object) -> None:
    """Print the `statistics` that `check_data` returns.

    If `output_directory` is set, it has the full list of problems, so only the first 10 of each
    kind are printed.
    """

    def format_values(values: dict[str, Any], format_spec: str = "") -> str:
        return (
            format_list([f"{name}: {value:{format_spec}}" for name, value in values.items()], 30)
            or "-"
        )

    print(
        "{format}: {frames} images, of which {background_frames} have no objects. "
        "{objects} objects, {outlined} with a polygon; {ignored} ignore regions.".format(
            **statistics
        )
    )
    print(f"Splits: {format_values(statistics['splits'])}")
    print(f"Classes: {format_values(statistics['by_class'])}")
    print(f"Distance from the lens center: {format_values(statistics['by_distance'])}")
    print(f"Mean IoU with the polygons: {format_values(statistics['fit'], '.2f')}")
    max_locations = 10 if output_directory else None
    for description, locations in statistics["problems"].items():
        print(f"{description}: {len(locations)}", *locations[:max_locations], sep="\n  ")
    if output_directory:
        footer = f"The full results and a contact sheet are in {output_directory}."
    else:
        footer = "Add -o DIR to write a contact sheet."
    print(footer if statistics["problems"] else f"No problems. {footer}")
