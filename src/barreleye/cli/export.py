"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from barreleye.cli import options as shared
from barreleye.cli.options import print_message

app = Typer()


@app.command()
def export(
    context: Context,
    model: Annotated[
        str, Argument(metavar="M", help="A run directory, a model's name, or a weights file.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The .onnx file to write.")
    ],
    target: Annotated[
        str, Option(metavar="onnx|tensorrt", help="The runtime that the file is for.")
    ] = "onnx",
    int8: Annotated[
        Path | None,
        Option(metavar="DATA", help="Quantize to int8; calibrate on a dataset, images or a video."),
    ] = None,
    static: Annotated[
        str | None,
        Option(metavar="640x480", help="A fixed input size, for TensorRT or embedded toolchains."),
    ] = None,
    half: Annotated[bool, Option("--half", help="For TensorRT: use float16.")] = False,
    nms: Annotated[bool, Option("--nms", help="For TensorRT: include NMS in the graph.")] = False,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write one ONNX file that contains the model, its prompt and its spec."""
    from barreleye.api.export import export

    print_message(f"Wrote {export(**context.params)}")
