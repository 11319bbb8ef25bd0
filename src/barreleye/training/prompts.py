"""Fitting a prompt to a data set, and showing what it has learned."""

from collections import Counter

import numpy as np

from barreleye.camera.circle import find_circle
from barreleye.camera.lens import Lens
from barreleye.camera.rig import build_camera_config
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size, compute_fitted_size
from barreleye.media.drawing import draw_text
from barreleye.media.images import read_image
from barreleye.models.prompt import Prompt
from barreleye.progress import log
from barreleye.structures import Dataset, PromptSpec
from barreleye.training.recipe import Recipe

_CIRCLE_FRAMES = 15


def picture_size(dataset: Dataset, recipe: Recipe) -> Size:
    """What the frames are fitted into: room for all, or with a prompt, the commonest shape."""
    sizes = Counter(
        compute_fitted_size(s.size, (recipe.size, recipe.size)) for s in dataset.samples
    )
    if recipe.prompt != "none":
        return sizes.most_common(1)[0][0]
    return max(width for width, _ in sizes), max(height for _, height in sizes)


def prompt_spec(recipe: Recipe, dataset: Dataset) -> PromptSpec | None:
    if recipe.prompt == "none":
        return None
    design, _, width = recipe.prompt.partition(":")
    picture = picture_size(dataset, recipe)
    matching = dataset.with_samples(
        s for s in dataset.samples if compute_fitted_size(s.size, picture) == picture
    )
    if len(matching) < len(dataset):
        log.warning(
            "The prompt belongs to %dx%d pictures; %d frames of other shapes are fitted into that.",
            *picture,
            len(dataset) - len(matching),
        )
    ellipse = _image_circle(recipe, matching, picture) if design == "ring" else None
    return PromptSpec.model_validate(
        {"design": design, "width": width, "picture": picture, "ellipse": ellipse}
    )


def _image_circle(recipe: Recipe, dataset: Dataset, picture: Size) -> tuple[float, ...]:
    """From a calibration that states where its picture ends, or else from the frames."""
    config = build_camera_config(recipe.lens or dataset[0].calibration, None, None)
    lens = (
        config.lens.scale_to_frame(dataset[0].size, config.origin)
        if isinstance(config.lens, Lens)
        else None
    )
    if lens is None or lens.fov is None:
        circles = [
            np.multiply(circle, np.tile(np.divide(picture, sample.size), 2))
            for sample in dataset.samples[:: -(-len(dataset) // _CIRCLE_FRAMES)]
            if (circle := find_circle(read_image(sample.path)))
        ]
        if circles:
            return tuple(np.median(circles, axis=0).round(2).tolist())
    if lens is None:
        raise BarreleyeError(
            f"--prompt {recipe.prompt}: the frames show no image circle; give --lens, or use frame"
        )
    return lens.scale_to_frame(picture).get_image_circle()


def prompt_picture(prompt: Prompt) -> np.ndarray:
    """The added grey levels about mid grey, stretched so that they can be seen."""
    reach = max(float(np.quantile(prompt.delta.detach().abs().cpu().numpy(), 0.99)), 1.0)
    levels = prompt.picture()[0].permute(1, 2, 0).detach().cpu().numpy()
    picture = np.ascontiguousarray((128 + 127 * levels / reach).clip(0, 255).astype(np.uint8))
    text = f"white: +{reach:.1f} grey levels"
    draw_text(picture, text, (picture.shape[1] / 2 - 60, picture.shape[0] / 2), (255, 255, 255))
    return picture
