"""Distillation of a pretrained neck into the slim neck that replaces it.

From random weights, the two necks are about equally accurate. The slim neck's deficit is therefore
the lost pretraining, which distillation on a small dataset restores only in part. The teacher is
the pretrained model itself: fine-tuning it briefly first gave a less accurate student.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.models.model import DetectionModel
from barreleye.models.network import ClassOutputs, Outputs
from barreleye.models.pretrained import transfer_weights
from barreleye.models.yolov5.head import ANCHORS_PER_LEVEL
from barreleye.nn import GSCSP, ConvBlock, GSConv
from barreleye.structures import ModelSpec

_OUTPUT_LOSS_WEIGHT = 0.3  # relative to the loss of the features
_BOX_LOSS_WEIGHT = 4.0  # within the loss of the outputs
_RIDGE = 1e-3  # relative to the inputs' mean variance


def build_neck_teacher(
    source: DetectionModel, student: DetectionModel, class_outputs: ClassOutputs
) -> DetectionModel | None:
    """Return `source` with the student's classes and anchors, if the student replaces its neck.

    Its backbone computes the same function as the student's initial one.
    """
    old, new = source.spec.architecture, student.spec.architecture
    if old.slim_neck or not new.slim_neck:
        return None
    layers = ("slim_neck", "deformable", "coordinate_attention")
    architecture = new.model_copy(
        update={layer: getattr(old, layer) and getattr(new, layer) for layer in layers}
    )
    teacher = DetectionModel(ModelSpec(architecture=architecture, classes=student.spec.classes))
    transfer_weights(source, teacher, class_outputs)
    return teacher.eval().requires_grad_(False)


def compute_distillation_loss(student: Outputs, teacher: Outputs) -> Tensor:
    """Return the loss of the neck's features and of a YOLOv5 head's maps, against the teacher's.

    The former is the MSE divided by the teacher's variance, averaged over the feature maps.
    """
    feature_errors = [
        functional.mse_loss(actual.float(), target.float()) / (target.float().var() + 1e-6)
        for actual, target in zip(student.features, teacher.features, strict=True)
    ]
    output_loss = _compute_output_loss(student.maps, teacher.maps)
    return torch.stack(feature_errors).mean() + _OUTPUT_LOSS_WEIGHT * output_loss


def _compute_output_loss(student_maps: Sequence[Tensor], teacher_maps: Sequence[Tensor]) -> Tensor:
    """KL divergence of objectness, plus class KL and box L1 weighted by the target objectness."""
    actual, target = (
        torch.cat([level.unflatten(1, (-1, ANCHORS_PER_LEVEL)).flatten(2) for level in maps], 2)
        for maps in (student_maps, teacher_maps)
    )  # (B, channels, anchors * cells)
    actual, target = actual.float(), target.float()
    probabilities = target[:, 4:].sigmoid()
    cross_entropy, entropy = (
        functional.binary_cross_entropy_with_logits(logits[:, 4:], probabilities, reduction="none")
        for logits in (actual, target)
    )
    divergence, objectness = cross_entropy - entropy, probabilities[:, 0]
    box_errors = (actual[:, :4].sigmoid() - target[:, :4].sigmoid()).abs().sum(dim=1)
    object_losses = divergence[:, 1:].sum(dim=1) + _BOX_LOSS_WEIGHT * box_errors
    return (divergence[:, 0] + objectness * object_losses).sum() / objectness.sum().clamp(min=1)


@torch.no_grad()
def initialize_slim_neck(model: DetectionModel, teacher: DetectionModel, images: Tensor) -> None:
    """Fit the slim neck to the teacher's activations on (B, 3, H, W) images by least squares.

    The convolutions are solved in order, each on the slim neck's own activations, so each corrects
    the errors of those before it. Both models are left in evaluation mode.
    """
    network, teacher_neck = model.eval().network, teacher.eval().network.neck
    batches = [teacher.network.extract_features(batch.float()) for batch in images.split(4)]
    features = [torch.cat(level) for level in zip(*batches, strict=True)]
    pairs = list(_pair_layers(network.neck, teacher_neck))
    # A bottleneck's shortcut is fitted to the residual that its GSConv branch leaves.
    branches: dict[Any, Any] = {
        stage.blocks[0].shortcut: stage.blocks[0].convs
        for stage in network.neck.children()
        if isinstance(stage, GSCSP)
    }
    for branch in branches.values():
        branch[1].depthwise_conv.norm.weight.fill_(0.01)  # with random weights it only adds noise
    activations: dict[nn.Module, Tensor] = {}

    def store_activation(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if isinstance(module, ConvBlock):  # its target is the value before the SiLU
            output = module.norm(module.conv(*inputs))
        activations[module] = output

    def get_target(block: ConvBlock, reference: nn.Module, channels: Tensor | slice) -> Tensor:
        target = activations[reference][:, channels]
        return target - activations[branches[block]] if block in branches else target

    with ExitStack() as hooks:
        for module in {reference for _, reference, _ in pairs}.union(branches.values()):
            hooks.enter_context(module.register_forward_hook(store_activation))
        for block, reference, channels in pairs:
            solve = partial(_solve_block, partial(get_target, block, reference, channels))
            hooks.enter_context(block.register_forward_pre_hook(solve))
        teacher_neck(features)
        network.neck(features)


def _get_dense_channels(layer: GSConv) -> Tensor:
    """Return the output index of each channel of the dense convolution, after the shuffle."""
    half = layer.dense_conv.conv.out_channels
    index = torch.arange(half)
    return index // 2 + index % 2 * half


def _pair_layers(
    neck: nn.Module, teacher_neck: nn.Module
) -> Iterator[tuple[ConvBlock, nn.Module, Tensor | slice]]:
    """Yield each dense block, the teacher's module that it is to match, and that one's channels."""
    student: Any
    teacher: Any
    for student, teacher in zip(neck.children(), teacher_neck.children(), strict=True):
        if isinstance(student, GSConv):
            yield student.dense_conv, teacher, _get_dense_channels(student)
            continue
        yield student.input_conv, teacher.input_conv, slice(None)
        yield student.skip_conv, teacher.skip_conv, slice(None)
        yield student.output_conv, teacher.output_conv, slice(None)
        (first, second), bottleneck = student.blocks[0].convs, teacher.blocks[0]
        yield first.dense_conv, bottleneck.conv1, _get_dense_channels(first)
        yield second.dense_conv, bottleneck, _get_dense_channels(second)
        yield student.blocks[0].shortcut, bottleneck, slice(None)


def _solve_block(get_target: Callable[[], Tensor], block: Any, inputs: tuple[Tensor]) -> None:
    """Set the block's weights by ridge regression from its input to the target pre-activation."""
    conv, target = block.conv, get_target().flatten(2)
    gram, cross = target.new_zeros(()), target.new_zeros(())
    for x, y in zip(inputs[0], target, strict=True):
        patches = functional.unfold(x, conv.kernel_size, 1, conv.padding, conv.stride)
        patches = functional.pad(patches, (0, 0, 0, 1), value=1.0)  # for the bias
        gram, cross = gram + (patches @ patches.T).double(), cross + (patches @ y.T).double()
    gram.diagonal()[:-1] += _RIDGE * gram.diagonal().mean()
    weights = torch.linalg.solve(gram, cross).T.float()
    block.load_fused_weights(weights[:, :-1].reshape(conv.weight.shape), weights[:, -1])
