"""Segment Anything (SAM), from the Hugging Face hub or a directory, prompted with boxes."""

from typing import Any

import numpy as np
import torch
import transformers

from barreleye.errors import BarreleyeError, summarize_error
from barreleye.models.devices import select_device

_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


class Sam:
    """A `Segmenter`. `size` is the side of the square image that it takes."""

    def __init__(self, name: str, device: str = "auto") -> None:
        torch_device = select_device(device)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            loaded: Any = transformers.SamModel.from_pretrained(
                name, weights_only=True, output_loading_info=True
            )
        except Exception as error:  # the hub's client and the loaders share no narrower base class
            raise BarreleyeError(
                f"{name}: SAM could not be loaded: {summarize_error(error)}"
            ) from None
        model, report = loaded
        if any(key.startswith("mask_decoder") for key in report["missing_keys"]):
            raise BarreleyeError(f"{name}: not a SAM model: it has no mask decoder")
        self._model = model.to(torch_device, torch.float32).eval()
        self.size: int = model.config.vision_config.image_size

    @torch.inference_mode()
    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = ((image - _MEAN) / _STD).transpose(2, 0, 1)
        inputs = {
            key: torch.tensor(values[None], dtype=torch.float32, device=self._model.device)
            for key, values in (("pixel_values", pixels), ("input_boxes", boxes))
        }
        outputs = self._model(**inputs, multimask_output=True)
        return outputs.pred_masks[0].cpu().numpy(), outputs.iou_scores[0].cpu().numpy()
