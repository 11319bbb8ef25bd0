"""Object detectors from the Hugging Face hub, or from a directory in its layout."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from barreleye.detectors.detr import decode_queries
from barreleye.detectors.network import (
    DEFAULT_SIZE,
    MAX_ASPECT,
    Candidates,
    LoadedModel,
    make_third_party_spec,
)
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.geometry.letterbox import get_image_size
from barreleye.models.devices import select_device
from barreleye.progress import log


def load_hub_model(name: str, device: str) -> LoadedModel:
    torch_device = select_device(device)
    network = HubNetwork(name, torch_device)
    log.info("Running in PyTorch on the %s.", "GPU" if torch_device.type == "cuda" else "CPU")
    spec = make_third_party_spec("hub", network.names, max(network.input_size or [DEFAULT_SIZE]))
    return LoadedModel(spec, lambda _: network, MAX_ASPECT, network.input_size)


class HubNetwork:
    """`input_size` is its image processor's, if that resizes all images to one size."""

    def __init__(self, name: str, device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._processor = transformers.AutoImageProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            model = transformers.AutoModelForObjectDetection.from_pretrained(
                name, trust_remote_code=False, weights_only=True
            )
        except Exception as error:  # the hub's client and the loaders share no narrower base class
            raise BarreleyeError(
                f"{name}: neither a local file or directory, nor an object detector that could be "
                f"loaded from Hugging Face: {summarize_error(error)}"
            ) from None
        self._model = model.float().to(device).eval()
        labels = model.config.id2label
        self.names = tuple(
            str(labels.get(index, index)) for index in range(model.config.num_labels)
        )
        size = self._processor.size
        width, height = (size.get(side) or size.get(f"max_{side}") for side in ("width", "height"))
        self.input_size = (width, height) if width and height else None

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray], conf: float) -> list[Candidates]:
        return [self._detect(image, conf) for image in images]

    def _detect(self, image: np.ndarray, conf: float) -> Candidates:
        inputs = self._processor(
            images=image.copy(),
            do_resize=False,  # the pipeline has chosen the scale
            do_pad=False,
            input_data_format="channels_last",
            return_tensors="pt",
        )
        outputs = self._model(**inputs.to(self._model.device))
        logits, boxes = (tensor[0].cpu().numpy() for tensor in (outputs.logits, outputs.pred_boxes))
        return decode_queries(logits, boxes, len(self.names), conf, get_image_size(image))
