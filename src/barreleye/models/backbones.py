"""timm's backbones, with their input normalisation, and their pretrained weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from barreleye.detectors.decoding import STRIDES
from barreleye.detectors.downloads import DETR_BACKBONE, fetch_detr_weights
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.models.layers import ConvBlock

PREFIX = "timm/"
# The visual-prompting paper's backbones, by their timm names.
PAPER_BACKBONES = {
    "resnet50": "resnet50.a1_in1k",
    "vgg19": "vgg19_bn.tv_in1k",
    "swin-t": "swin_tiny_patch4_window7_224.ms_in22k",
    "swin-s": "swin_small_patch4_window7_224.ms_in22k",
}


def timm_name(model: str) -> str | None:
    if model.startswith(PREFIX):
        return model.removeprefix(PREFIX)
    return PAPER_BACKBONES.get("resnet50" if model == "road" else model)


def require_backbone(model: str) -> str:
    """The timm name. Only timm's built-in models pass, so that a spec cannot load remote code."""
    import timm

    name = timm_name(model) or ""
    try:
        known = ":" not in name and timm.is_model(name) and timm.get_pretrained_cfg(name)
    except RuntimeError:
        known = False
    if not known:
        raise BarreleyeError(f"--model {model}: timm has no model of that name")
    return name


class TimmBackbone(nn.Module):
    """Maps at strides 8, 16 and 32, with `widths` channels."""

    mean: Tensor
    spread: Tensor

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model
        self.body = self._create(pretrained=False)
        info = self.body.feature_info
        self.widths = tuple(info.channels())
        self.channels_last = getattr(self.body, "output_fmt", "NCHW") == "NHWC"
        for key, name in (("mean", "mean"), ("std", "spread")):
            values = 255 * torch.tensor(self.body.pretrained_cfg[key]).view(3, 1, 1)
            self.register_buffer(name, values)

    def _create(self, pretrained: bool, **source: Any) -> Any:
        import timm

        name = require_backbone(self._model)
        options: dict[str, Any] = {"features_only": True}
        if name.startswith("swin"):  # windows that follow the input, whatever its size
            options |= {"strict_img_size": False, "img_size": 640}
        try:
            with torch.device("meta"):
                empty: Any = timm.create_model(name, **options)
            strides = empty.feature_info.reduction()
        except RuntimeError, TypeError, AttributeError:
            strides = []
        if not set(STRIDES) <= set(strides):
            raise BarreleyeError(f"--model {self._model}: has no maps at strides 8, 16 and 32")
        taps = (4, 8, 32) if self._model == "vgg19" else STRIDES
        indices = [len(strides) - 1 - strides[::-1].index(stride) for stride in taps]
        body = timm.create_model(name, pretrained, out_indices=indices, **options, **source)
        return _without_conv_biases(body) if self._model == "vgg19" else body

    def load_pretrained(self, state: Mapping[str, Tensor] | None, origin: object) -> None:
        """From a timm state dict, or for None, from the hub."""
        try:
            if state is None and self._model == "resnet50":  # the one trained on COCO
                state = load_file(fetch_detr_weights())
            if state is not None and any(key.startswith(DETR_BACKBONE) for key in state):
                keys = (key for key in state if key.startswith(DETR_BACKBONE))
                state = {key.removeprefix(DETR_BACKBONE): state[key] for key in keys}
            source = (
                {} if state is None else {"pretrained_cfg_overlay": {"state_dict": dict(state)}}
            )
            if state is not None:
                self._require_same_shapes(state, origin)
            self.body = self._create(pretrained=True, **source)
        except BarreleyeError:
            raise
        except Exception as error:  # the hub's client and timm share no narrower base
            raise BarreleyeError(
                f"{origin}: the weights of {self._model} could not be loaded "
                f"({summarize_error(error)}). Bring timm's file for {timm_name(self._model)} and name "
                "it with --init, or use --tuning scratch"
            ) from None

    def _require_same_shapes(self, state: Mapping[str, Tensor], origin: object) -> None:
        """timm loads non-strictly, and would silently accept another model's weights."""
        shapes = {key.replace("_", "."): tensor.shape for key, tensor in state.items()}
        for key, tensor in self.body.named_parameters():
            if shapes.get(key.replace("_", ".")) != tensor.shape:
                raise BarreleyeError(
                    f"{origin}: not timm's weights for {self._model}: {key} differs"
                )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = self.body((pixels - self.mean) / self.spread)
        if self._model == "vgg19":  # the paper taps it after pools 3 and 4, and timm before them
            maps[:2] = [functional.max_pool2d(level, 2) for level in maps[:2]]
        return [level.permute(0, 3, 1, 2) for level in maps] if self.channels_last else maps


@torch.no_grad()
def _without_conv_biases(vgg: nn.Module) -> nn.Module:
    """The paper's VGG has no convolution biases, so fold timm's into the batch norms."""
    layers: list[Any] = list(vgg.children())
    for convolution, norm in zip(layers, layers[1:], strict=False):  # noqa: RUF007
        if isinstance(convolution, nn.Conv2d) and convolution.bias is not None:
            norm.running_mean -= convolution.bias
            convolution.bias = None
    return vgg


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Adapters(nn.Module):
    """1x1 convolutions to the neck's widths, after a layer norm for a transformer.

    They are not pretrained, so they belong to the neck, and train when the backbone is frozen.
    """

    def __init__(self, backbone: TimmBackbone, widths: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                *([_ChannelNorm(channels)] if backbone.channels_last else []),
                *([ConvBlock(channels, width)] if channels != width else []),
            )
            for channels, width in zip(backbone.widths, widths, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [level(x) for level, x in zip(self.levels, maps, strict=True)]
