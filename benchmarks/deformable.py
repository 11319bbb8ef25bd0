"""Time deformable convolution against torchvision's (forward and backward, parking-s shapes)."""

import time

import torch
from torchvision.ops import deform_conv2d

from barreleye.nn import apply_deformable_conv


def run_torchvision(x, offsets, masks, kernel):
    return deform_conv2d(x, offsets, kernel, padding=1, mask=masks)


for channels, side in ((64, 80), (128, 40), (256, 20)):
    shapes = [(2, count, side, side) for count in (channels, 18, 9)] + [(channels, channels, 3, 3)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    best_seconds = dict.fromkeys((apply_deformable_conv, run_torchvision), float("inf"))
    for function in [apply_deformable_conv, run_torchvision] * 4:
        start_time = time.perf_counter()
        torch.autograd.grad(function(*inputs).sum(), inputs)
        best_seconds[function] = min(best_seconds[function], time.perf_counter() - start_time)
    barreleye_ms, torchvision_ms = (1000 * seconds for seconds in best_seconds.values())
    print(
        f"{channels} x {side} x {side}: {barreleye_ms:.0f} ms, torchvision "
        f"{torchvision_ms:.0f} ms, speedup {torchvision_ms / barreleye_ms:.1f}x"
    )
