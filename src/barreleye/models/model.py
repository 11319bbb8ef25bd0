"""A network with its prompt and its spec: the module that is trained, saved and exported."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from barreleye.detectors.decoding import STRIDES, Decoder
from barreleye.detectors.network import Candidates
from barreleye.detectors.ray_branch import RayBranchDecoder
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import make_padded_batch
from barreleye.models.losses import LOSS_TERMS, require_loss_terms
from barreleye.models.network import DetectionNetwork, Outputs
from barreleye.models.registry import get_family, resolve_model_name
from barreleye.models.targets import Targets, build_targets
from barreleye.nn import VisualPrompt
from barreleye.nn.validation import check_shape
from barreleye.structures import ModelSpec, Objects, PromptSpec
from barreleye.structures.spec import LossConfig


class DetectionModel(nn.Module):
    """The model of a spec. The weights are random unless `network` is given."""

    def __init__(self, spec: ModelSpec, network: DetectionNetwork | None = None) -> None:
        super().__init__()
        family = get_family(spec.architecture.name)
        resolved: dict[str, object] = {"name": resolve_model_name(spec.architecture.name)}
        if family.default_anchors:
            anchors = spec.architecture.anchors or family.default_anchors
            resolved |= {"head": "box", "ray_branch": False, "anchors": anchors}
        if spec.architecture.head != "residual":
            resolved["ray_branch"] = False
        architecture = spec.architecture.model_copy(update=resolved)
        self.spec = spec.model_copy(update={"architecture": architecture})
        self.network = network or family.build_network(architecture, len(spec.classes))
        self.prompt = build_prompt(spec.prompt) if spec.prompt else None

    def forward(self, images: Tensor, backbone_features: Sequence[Tensor] | None = None) -> Outputs:
        """Run (B, 3, H, W) RGB images from 0 to 255, or else their cached `backbone_features`.

        The images are uint8 or floating point, and H and W are multiples of 32.
        """
        if backbone_features is not None:
            return self.network.forward_features(backbone_features)
        check_shape("images", images, "B", 3, "H", "W")
        if any(side % STRIDES[-1] for side in images.shape[2:]):
            raise ValueError(
                f"the height and width of images must be multiples of {STRIDES[-1]}, "
                f"got shape {tuple(images.shape)}"
            )
        device_type = images.device.type
        if torch.is_autocast_enabled(device_type):
            pixels = images.to(torch.get_autocast_dtype(device_type))
        else:
            pixels = images.to(next(self.network.head.parameters()).dtype)
        return self.network(self.prompt(pixels) if self.prompt else pixels)

    def decode(self, outputs: Outputs) -> dict[str, Tensor]:
        """Return (B, cells, 4) `boxes` and (B, cells, classes) `scores`, before NMS.

        A head with rays adds (B, cells, 2) `centers` and (B, cells, rays) `radii`.
        """
        return self.network.decode(outputs)

    def build_targets(self, objects_per_image: Sequence[Objects]) -> Targets:
        """Return the targets of a batch on the model's device. Coordinates are input pixels."""
        device = next(self.parameters()).device
        targets = build_targets(objects_per_image, self.spec.architecture)
        return Targets(*(column.to(device) for column in targets))

    def compute_losses(
        self, outputs: Outputs, targets: Targets, config: LossConfig | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted terms, whose sum is the loss. Call it outside autocast."""
        config = config or LossConfig()
        require_loss_terms(config.terms)
        outputs = outputs._replace(maps=[level.float() for level in outputs.maps])
        losses = self.network.head.compute_losses(outputs, targets, config)
        for name, weight in config.terms.items():
            term = LOSS_TERMS[name](self, outputs, targets)
            if not isinstance(term, Tensor) or term.ndim:
                actual = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else repr(term)
                raise BarreleyeError(f"Loss term {name} must return a scalar tensor, got {actual}")
            losses[name] = weight * term
        return losses

    def get_tensor_names(self, *modules: nn.Module) -> set[str]:
        """Return the keys of the state dict that belong to these submodules."""
        prefixes = {module: name for name, module in self.named_modules()}
        return {
            name for module in modules for name in module.state_dict(prefix=f"{prefixes[module]}.")
        }


def build_prompt(spec: PromptSpec) -> VisualPrompt:
    """Return a prompt whose delta is zero."""
    width, height = spec.image_size
    try:
        return VisualPrompt(height, width, spec.padding, spec.design, "zero", spec.ellipse)
    except ValueError as error:
        raise BarreleyeError(f"--prompt {spec.design}:{spec.padding}: {error}") from None


def get_bias_parameters(module: nn.Module) -> list[nn.Parameter]:
    biases = (getattr(layer, "bias", None) for layer in module.modules())
    return [bias for bias in biases if isinstance(bias, nn.Parameter)]


class TorchNetwork:
    """Adapts a model in evaluation mode to the pipeline's `Network`, without exporting it."""

    def __init__(self, model: DetectionModel) -> None:
        spec, self._branch = model.spec, model.network.head.ray_branch
        self._model, self.names = model, spec.classes
        self._decoder = RayBranchDecoder(spec, self._run_branch) if self._branch else Decoder(spec)

    @torch.inference_mode()
    def __call__(self, images: Sequence[np.ndarray], conf: float) -> list[Candidates]:
        batch = torch.from_numpy(make_padded_batch(images)).to(
            next(self._model.parameters()).device
        )
        maps, features = self._model(batch.permute(0, 3, 1, 2))
        if self._branch:
            maps = [*maps, self._branch.compute_features(features[0])]
        arrays = [level.float().cpu().numpy() for level in maps]
        return [self._decoder(levels, conf) for levels in zip(*arrays, strict=True)]

    def _run_branch(self, *inputs: np.ndarray) -> list[np.ndarray]:
        assert self._branch
        tensors = (torch.from_numpy(array).to(self._branch.directions.device) for array in inputs)
        return [self._branch(*tensors).cpu().numpy()]
