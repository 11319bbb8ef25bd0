"""Match one list of class names to another."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from barreleye.errors import BarreleyeError, format_list

_GROUPS = {
    "person": ("pedestrian",),
    "vehicle": ("car", "bus", "truck"),
    "bike": ("bicycle", "motorcycle"),
}
ROAD_GROUPS = tuple(_GROUPS)
_GROUP_BY_MEMBER = {member: group for group, members in _GROUPS.items() for member in members}
# Synonyms of a whole group, as opposed to subclasses of it.
_SYNONYMS = {"pedestrian": "person"}
# Plurals, and the spellings of Darknet and Pascal VOC.
_SPELLINGS = {
    **dict.fromkeys(("people", "persons"), "person"),
    **{f"{name}s": name for name in ("vehicle", "car", "truck", "bike", "bicycle", "pedestrian")},
    **dict.fromkeys(("motorbike", "motorbikes", "motorcycles", "motor bike"), "motorcycle"),
    "buses": "bus",
    "lorry": "truck",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
    "cellphone": "cell phone",
    "hair dryer": "hair drier",
}
# COCO's 91 category ids have gaps. Models name those with a placeholder or the removed class.
_COCO_GAP_NAMES = re.compile(
    r"n/a|label \d+|\d+|background|none|street sign|hat|shoe|eye glasses|plate|mirror|window|desk"
    r"|door|blender|hair brush"
)

COCO_NAMES = tuple(
    name.replace("_", " ")
    for name in """
    person bicycle car motorcycle airplane bus train truck boat traffic_light fire_hydrant
    stop_sign parking_meter bench bird cat dog horse sheep cow elephant bear zebra giraffe backpack
    umbrella handbag tie suitcase frisbee skis snowboard sports_ball kite baseball_bat
    baseball_glove skateboard surfboard tennis_racket bottle wine_glass cup fork knife spoon bowl
    banana apple sandwich orange broccoli carrot hot_dog pizza donut cake chair couch potted_plant
    bed dining_table toilet tv laptop mouse remote keyboard cell_phone microwave oven toaster sink
    refrigerator book clock vase scissors teddy_bear hair_drier toothbrush
    """.split()  # noqa: SIM905
)


Renames = str | Iterable[str] | None  # rules such as "car,van=vehicle"


@lru_cache(4096)
def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def get_canonical_name(name: str) -> str:
    return _SPELLINGS.get(_normalize_name(name), _normalize_name(name))


def has_coco_classes(names: Sequence[str]) -> bool:
    """Return whether `names` are COCO's 80 classes, in any known spelling, and no others."""
    canonical_names = set(map(get_canonical_name, names))
    others = canonical_names.difference(COCO_NAMES, ["background"])
    if len(names) >= 90:
        others = {name for name in others if not _COCO_GAP_NAMES.fullmatch(name)}
    return canonical_names.issuperset(COCO_NAMES) and not others


class ClassMatcher:
    """Matches classes by `--rename` rules, then by case-insensitive name, then by class group."""

    def __init__(self, rename: Renames = None) -> None:
        self._rules: list[tuple[str, str]] = []
        self._rename_cache: dict[tuple[str, ...], tuple[tuple[str, ...], np.ndarray]] = {}
        for rule in [rename] if isinstance(rename, str) else rename or ():
            old, _, new = (side.strip() for side in rule.partition("="))
            if not old or not new:
                raise BarreleyeError(f"--rename {rule}: expected old=new, such as car,van=vehicle")
            self._rules += [(_normalize_name(pattern), new) for pattern in old.split(",")]

    def rename(self, name: str) -> str:
        """Return the new name from the first rule that matches `name`, or else `name` itself."""
        normalized = _normalize_name(name)
        return next((new for old, new in self._rules if fnmatchcase(normalized, old)), name)

    def rename_all(self, names: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the distinct renamed `names`, and the index among them of each original name."""
        if (names := tuple(names)) not in self._rename_cache:  # cached: called for every frame
            entries: dict[str, tuple[int, str]] = {}
            renamed = map(self.rename, names)
            indices = [
                entries.setdefault(_normalize_name(new), (len(entries), new))[0] for new in renamed
            ]
            self._rename_cache[names] = (
                tuple(new for _, new in entries.values()),
                np.array(indices, int),
            )
        return self._rename_cache[names]

    def get_group(self, name: str) -> str:
        """Return the class group of `name` after renaming, or its canonical name if it has none."""
        normalized = get_canonical_name(self.rename(name))
        return _GROUP_BY_MEMBER.get(normalized, normalized)

    def get_group_ids(self, names: Sequence[str]) -> np.ndarray:
        """Return a group id for each of `names`. Classes with one id suppress each other in NMS."""
        return np.unique([self.get_group(name) for name in names], return_inverse=True)[1]

    def match(self, sources: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        """Return, for each of `sources`, the index of the matching class in `targets`, or -1.

        A class matches its group, but not the reverse, nor another member: the source `car` matches
        the target `vehicle`, but neither `vehicle` nor `bus` matches the target `car`.
        """
        by_name = {_normalize_name(self.rename(name)): index for index, name in enumerate(targets)}
        by_canonical_name = {get_canonical_name(name): index for name, index in by_name.items()}
        by_group = {_SYNONYMS.get(name, name): index for name, index in by_canonical_name.items()}

        def find_target(source: str) -> int:
            name = _normalize_name(self.rename(source))
            if name in by_name:
                return by_name[name]
            return by_canonical_name.get(
                get_canonical_name(name), by_group.get(self.get_group(source), -1)
            )

        return np.array([find_target(source) for source in sources], dtype=int)

    def find_source_classes(
        self, sources: Sequence[str], targets: Sequence[str]
    ) -> list[list[int]]:
        """Return, per target class, the indices of `sources` that can initialize its weights."""
        target_indices = self.match(sources, targets)
        groups = [self.get_group(name) for name in sources]
        return [
            np.flatnonzero(target_indices == index).tolist()
            or [source for source, group in enumerate(groups) if group == self.get_group(name)]
            for index, name in enumerate(targets)
        ]


@lru_cache(maxsize=4096)
def is_class(label: str, *names: str) -> bool:
    """Return whether `label` is one of the classes or groups `names`, in any known spelling."""
    return bool(ClassMatcher().match([label], names)[0] >= 0)


def describe_match(
    sources: Sequence[str], targets: Sequence[str], source_indices: Sequence[Sequence[int]]
) -> str:
    """Return a one-line summary of the mapping from the model's classes, `sources`, to `targets`.

    `source_indices[i]` lists the source classes that map to `targets[i]`.
    """
    parts = [
        f"{name} <- {format_list([sources[index] for index in indices]) or 'nothing'}"
        for name, indices in zip(targets, source_indices, strict=True)
    ]
    if len(parts) > 20 and list(sources) == list(targets):
        return f"all {len(parts)} classes of the model"
    used = {index for indices in source_indices for index in indices}
    unused = [name for index, name in enumerate(sources) if index not in used]
    suffix = f"; and {len(parts) - 20} more" if len(parts) > 20 else ""
    return (
        "; ".join(parts[:20])
        + suffix
        + (f". Without a match: {format_list(unused)}" if unused else "")
    )
