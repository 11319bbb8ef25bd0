"""Store training batches with their DINOv2 tokens. Run it again to resume.

    python -m recipes.overhead.tokens WORK_DIRECTORY BATCH_COUNT

The tokens cost more than a step of `overhead-large`'s neck and head, so each is used several times.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor

from barreleye.models.serialization import write_tensors
from barreleye.models.targets import Targets
from barreleye.training.batches import Batch
from recipes.overhead.dinov2 import load_dinov2
from recipes.overhead.windows import SIDE, WindowBatches, load_pools

_BATCH_SIZE, _SEED = 8, 1
_INPUT_NAMES = ["pixels", "max_tile_width"]
_TILED_INTERVAL = 4  # one batch in this many is divided into two tiles, as a panorama is


class StoredBatches:
    """A `BatchSource` of the files that `main` wrote. A batch's fingerprint is its path."""

    def __init__(self, work_directory: Path) -> None:
        directory = work_directory / "tokens"
        self._paths = sorted(directory.glob("[0-9]*.safetensors"))
        if not self._paths:
            raise FileNotFoundError(f"{directory} has no batches; run recipes.overhead.tokens")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Batch:
        epoch, step = divmod(index, len(self))
        path = self._paths[np.random.default_rng(epoch).permutation(len(self))[step]]
        targets = Targets(*(read_tensor(path, name) for name in Targets._fields))
        return Batch(read_tensor(path, "images"), targets, fingerprints=[str(path)])


def get_tile_width(batch_index: int) -> int:
    return SIDE if batch_index % _TILED_INTERVAL else SIDE // 2


def read_tensor(path: Path | str, name: str) -> Tensor:
    with safetensors.safe_open(path, "torch") as file:
        return file.get_tensor(name)


def open_quantized_dinov2() -> onnxruntime.InferenceSession:
    """On a CPU, int8 takes half of PyTorch's time. Its tokens' cosine similarity is over 0.97."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with TemporaryDirectory() as directory:
        path, example = f"{directory}/dinov2.onnx", (torch.zeros(1, 3, SIDE, SIDE), SIDE)
        torch.onnx.export(load_dinov2(), example, path, input_names=_INPUT_NAMES, dynamo=False)
        quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True)
        return onnxruntime.InferenceSession(path, options)


def main(work_directory: Path, batch_count: int) -> None:
    session = open_quantized_dinov2()
    batches = WindowBatches(
        load_pools(work_directory, torch.device("cpu")), _BATCH_SIZE, seed=_SEED
    )
    for index in range(batch_count):
        if not (path := work_directory / f"tokens/{index:05d}.safetensors").exists():
            images, targets, *_ = batches[index]
            tile_side = np.array(get_tile_width(index))
            outputs = [
                session.run(None, dict(zip(_INPUT_NAMES, (pixels[None], tile_side), strict=True)))[
                    0
                ]
                for pixels in images.permute(0, 3, 1, 2).float().numpy()
            ]
            tokens = torch.from_numpy(np.concatenate(outputs)).half()
            write_tensors(path, {"images": images, "tokens": tokens, **targets._asdict()}, {})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), int(sys.argv[2]))
