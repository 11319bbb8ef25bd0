"""The registry's record types, and the `Network` that runs a model file of any family."""

from collections.abc import Callable, Sequence
from functools import partial
from math import lcm, prod
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import onnx

from barreleye.detectors.downloads import Download
from barreleye.detectors.model_file import InputFormat, ModelFile
from barreleye.detectors.network import Candidates, LoadedModel, Network, PendingCandidates
from barreleye.detectors.partial_weights import JoinedModel
from barreleye.detectors.runtime import Backend, Session
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.progress import log
from barreleye.structures import ModelSpec
from barreleye.threads import get_cpu_count, start_task

# Up to this batch size in pixels, multithreaded inference spends much of its time synchronizing.
_MAX_SINGLE_CORE_PIXELS = 640 * 640
# Compiling the single-core session takes as long as several small batches, which is all that one
# image has. It is therefore used only after this many small batches.
_SINGLE_CORE_DELAY = 4
# Each input shape costs a session on a GPU, so inputs are padded to multiples of this many pixels.
_GPU_STRIDE = 128


class OutputDecoder(Protocol):
    spec: ModelSpec

    def __call__(self, outputs: Sequence[np.ndarray], conf: float, size: Size) -> Candidates:
        """Return the candidates of one image that score at least `conf`, in input pixels.

        `outputs` have no batch axis. `size` is the width and height of the padded input.
        """


class Family(NamedTuple):
    """A group of model files that have the same input and output layout.

    Attributes:
        name: The family's name.
        matches: Returns whether a file has this layout.
        input: Returns a file's input size, padding and normalization.
        decoder: Returns a file's output decoder, whose spec has the class names.
        rewrite: Returns the graph to run instead of the file's. Its second argument enables the
            visual prompt. None if the file's graph runs unmodified.
        max_aspect: The largest supported ratio of input width to height, or None for no limit.
    """

    name: str
    matches: Callable[[ModelFile], bool]
    input: Callable[[ModelFile], InputFormat]
    decoder: Callable[[ModelFile], OutputDecoder]
    rewrite: Callable[[ModelFile, bool], onnx.ModelProto] | None = None
    max_aspect: float | None = None

    def load(self, file: ModelFile, quiet: bool = False) -> LoadedModel:
        """Load `file`, which must match this family. `quiet` disables logging the runtime."""
        decoder, input_format = self.decoder(file), self.input(file)

        def create_network(use_prompt: bool) -> Network:
            session = (
                file.compile_graph(self.rewrite(file, use_prompt)) if self.rewrite else file.session
            )
            if session.on_gpu and not use_prompt:  # A prompt's input has one size already.
                gpu_format = input_format._replace(stride=lcm(input_format.stride, _GPU_STRIDE))
                return SessionNetwork(session, decoder, gpu_format, quiet)
            return SessionNetwork(session, decoder, input_format, quiet)

        return LoadedModel(decoder.spec, create_network, self.max_aspect, input_format.size)


class DetectorRecord(NamedTuple):
    """A detector that users can select by name.

    Attributes:
        name: The value of `--model` that selects it.
        family: The family of its model file.
        weights: The source, checksums and license of the weights to download.
        joined: The weights bundled with barreleye, if the download is only part of the model.
        base: The name of the detector that it was fine-tuned from, if that detector is used for
            auto-calibration and for the classes that this one lacks.
        is_trainable: Whether `train` and `export` can build its network.
    """

    name: str
    family: Family
    weights: Download
    partial_weights: JoinedModel | None = None
    base: str | None = None
    is_trainable: bool = True

    def fetch_onnx_model(self) -> Path:
        """Return the path of the ONNX model, downloading and assembling it on first use."""
        return self.partial_weights.onnx() if self.partial_weights else self.weights.fetch()

    def load_quiet_network(self, backend: Backend) -> Network:
        """Load this detector as an auxiliary network, which does not log its runtime."""
        return self.family.load(
            ModelFile(self.fetch_onnx_model(), *backend), quiet=True
        ).build_network(False)

    def fetch_trainable_weights(self) -> Path:
        """Return the path of the weights to train from, downloading them on first use."""
        if not self.is_trainable:
            raise BarreleyeError(f"{self.name} cannot be trained or exported; use overhead")
        return self.partial_weights.weights() if self.partial_weights else self.weights.fetch()


class SessionNetwork:
    """A `Network` that batches images for an inference session and decodes its outputs."""

    def __init__(
        self,
        session: Session,
        decoder: OutputDecoder,
        input_format: InputFormat,
        quiet: bool = False,
    ) -> None:
        self.session, self.names = session, decoder.spec.classes
        self._decoder, self.input_format = decoder, input_format
        self._has_logged_runtime, self._small_batch_count = quiet, 0

    def __call__(self, images: Sequence[np.ndarray], conf: float) -> list[Candidates]:
        return self.start_inference([images], conf, alone=True)()

    def start_inference(
        self, batches: Sequence[Sequence[np.ndarray]], conf: float, alone: bool
    ) -> PendingCandidates:
        """Start inference, and return a function that waits for the candidates of each image.

        Small batches run in parallel, on one core each.

        Args:
            batches: Lists of (H, W, 3) uint8 RGB images. The images of a list have the same size.
            conf: The minimum score of a candidate.
            alone: Whether no other inference runs concurrently. If so, and only one batch is
                small, that batch uses all cores.
        """
        # Logged on first use, so that an error about an invalid source is the only output.
        if not self._has_logged_runtime:
            log.info("Running in %s.", self.session.description)
            self._has_logged_runtime = True
        session_batches = []
        for images in batches:
            batch_size = max(1, self.input_format.get_batch_size(len(images)))
            for offset in range(0, len(images), batch_size):
                session_batches.append(images[offset : offset + batch_size])
        pixel_counts = [
            len(batch) * prod(self.input_format.get_padded_size(get_image_size(batch[0])))
            for batch in session_batches
        ]
        is_small = [
            count <= _MAX_SINGLE_CORE_PIXELS and get_cpu_count() > 1 for count in pixel_counts
        ]
        self._small_batch_count += sum(is_small)
        is_parallel = sum(is_small) > 1 or not alone
        is_parallel &= self._small_batch_count > _SINGLE_CORE_DELAY
        largest_first = sorted(range(len(session_batches)), key=lambda index: -pixel_counts[index])
        tasks = {}
        for index in largest_first:
            session = self.session.single_core if is_small[index] and is_parallel else self.session
            batch = session_batches[index]
            tasks[index] = start_task(partial(self._run_batch, session, conf, batch))
        return lambda: [candidates for index in sorted(tasks) for candidates in tasks[index]()]

    def _run_batch(
        self, session: Session, conf: float, batch: Sequence[np.ndarray]
    ) -> list[Candidates]:
        outputs = session(*self.input_format.prepare_inputs(batch))
        padded_size = self.input_format.get_padded_size(get_image_size(batch[0]))
        return [
            self._decoder([output[index] for output in outputs], conf, padded_size)
            for index in range(len(batch))
        ]
