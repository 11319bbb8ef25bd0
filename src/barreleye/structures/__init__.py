"""Data types shared by all packages."""

from barreleye.structures.classes import ClassMatcher
from barreleye.structures.dataset import Dataset, Sample
from barreleye.structures.objects import Objects
from barreleye.structures.spec import Architecture, ModelSpec, PromptSpec

__all__ = [
    "Architecture",
    "ClassMatcher",
    "Dataset",
    "ModelSpec",
    "Objects",
    "PromptSpec",
    "Sample",
]
