"""The flags and final messages that several commands share."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from barreleye.errors import BarreleyeError

Sources = Annotated[
    list[str],
    Argument(metavar="SOURCE...", help="Images, directories, globs, videos, webcams or URLs."),
]
OutputDirectory = Annotated[Path, Option("-o", "--output", metavar="DIR", help="Output directory.")]
CountingFps = Annotated[
    float | None,
    Option(help="Maximum frames per second to process. Default: 5, and more for fast objects."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing results.")]
Model = Annotated[
    str | None,
    Option(
        metavar="M",
        help="An .onnx file, an OpenVINO or run directory, a Hugging Face id, or overhead "
        "(the default), overhead-large, yolox-nano, yolox-tiny, yolox-s or road.",
    ),
]
Lens = Annotated[
    str | None,
    Option(metavar="FILE|DEGREES", help="A calibration, or the datasheet's field of view."),
]
Mount = Annotated[
    str | None,
    Option(metavar="ceiling|wall|table", help="The kind of mount; the tilt is estimated."),
]
Height = Annotated[
    float | None, Option(metavar="METERS", help="The camera's height, for ground positions.")
]
Rig = Annotated[Path | None, Option(metavar="FILE", help="Each camera's lens, pose and mask.")]
View = Annotated[
    str | None,
    Option(
        metavar="raw|tiled|upright", help="Default: raw for trained runs, upright for other models."
    ),
]
Effort = Annotated[str | None, Option(metavar="fast|best", help="Implies the upright view.")]
Classes = Annotated[
    str | None,
    Option(
        metavar="person,vehicle|all",
        help="Classes to keep. Default for COCO models: people, vehicles and bikes.",
    ),
]
Rename = Annotated[
    list[str] | None,
    Option(metavar="car,van=vehicle", help="Rename or merge classes. May be repeated."),
]
Set = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Override a recipe key. May be repeated.")
]
Size = Annotated[int | None, Option(metavar="PIXELS", help="Longer side of the network's input.")]
Runtime = Annotated[
    str | None, Option(metavar="auto|onnxruntime|openvino", help="Inference runtime.")
]
Device = Annotated[
    str | None, Option(metavar="auto|cpu|cuda[:N]", help="auto uses a GPU if there is one.")
]
Precision = Annotated[
    str | None,
    Option(metavar="auto|float32", help="auto uses the fastest that preserves the results."),
]
Motion = Annotated[
    bool | None,
    Option("--motion/--no-motion", help="In video, run inference only on changed regions."),
]
Workers = Annotated[
    int | None,
    Option(metavar="N", help="Share recordings among N processes. Run it again to resume."),
]
Scheduler = Annotated[
    str | None, Option(metavar="tcp://HOST:PORT", help="Like --workers, on a Dask cluster.")
]
CaFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="Also trust this TLS certificate or certificate authority."),
]
Insecure = Annotated[bool, Option("--insecure", help="Do not verify TLS certificates.")]
Conf = Annotated[float | None, Option(help="Minimum score. Default: 0.3; 0.01 in eval.")]
Feedback = Annotated[
    Path | None, Option(metavar="FILE", help="Correct the detections with a file from teach.")
]

CAMERA_FLAGS = {"lens": Lens, "mount": Mount, "height": Height, "rig": Rig}
DETECTOR_FLAGS = CAMERA_FLAGS | {
    "view": View,
    "effort": Effort,
    "conf": Conf,
    "classes": Classes,
    "rename": Rename,
    "size": Size,
    "runtime": Runtime,
    "device": Device,
    "precision": Precision,
    "motion": Motion,
    "feedback": Feedback,
}


def add_flags(flags: Mapping[str, Any]) -> Callable[[Callable], Callable]:
    """Return a decorator that replaces a command's `**flags` with the annotations in `flags`."""

    def add_parameters(command: Callable) -> Callable:
        *named_parameters, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
            for name, flag in flags.items()
        ]
        command.__signature__ = inspect.Signature([*named_parameters, *added])  # type: ignore[attr-defined]
        return command

    return add_parameters


def print_message(text: str) -> None:
    """Print `text` to standard error."""
    print(text, file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    """Return "1 frame" or "2 frames"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def require_no_failures(failures: list[str], item_name: str) -> None:
    """Raise if there are `failures`. `item_name` is the plural of what failed."""
    if failures:
        raise BarreleyeError(f"{len(failures)} {item_name} failed; they are listed above")
