"""Recipe settings as a flat mapping of dotted keys: merging, and migration from format 1."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from barreleye.errors import BarreleyeError, redact_value
from barreleye.structures.format1 import RECIPE_KEYS, migrate_recipe_setting

Settings = dict[str, Any]


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """Convert {"a": {"b": 1}} to {"a.b": 1}."""
    flat: Settings = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest_settings(settings: Mapping[str, Any]) -> Settings:
    """The inverse of `flatten_settings`."""
    nested: Settings = {}
    for dotted_key, value in settings.items():
        *sections, key = dotted_key.split(".", 2)
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[key] = value
    return nested


def merge_settings(
    layers: Iterable[Mapping[str, Any]], valid_keys: Collection[str], origin: object
) -> Settings:
    """Flatten, migrate and merge `layers`. A later `epochs` or `minutes` replaces both."""
    merged: Settings = {}
    for layer in layers:
        if layer.get("epochs") is not None or layer.get("minutes") is not None:
            merged |= {"epochs": None, "minutes": None}
        for layer_key, layer_value in flatten_settings(layer).items():
            try:
                migrated = migrate_recipe_setting(layer_key, layer_value)
            except ValueError as error:
                raise BarreleyeError(f"{origin}: {error}") from None
            for key in migrated:
                if not key.startswith("loss.terms."):
                    require_known_key(key, valid_keys, origin)
            merged |= migrated
    return merged


def find_nearest_key(key: str, valid_keys: Collection[str]) -> str:
    """Return the valid key that is most similar to `key`, or to its last component."""
    by_spelling = {valid.rpartition(".")[2]: valid for valid in reversed(list(valid_keys))}
    by_spelling |= {valid: valid for valid in valid_keys}
    by_spelling |= {old: new for old, new in RECIPE_KEYS.items() if new in valid_keys}
    key = re.sub(r"\blr\b", "learning_rate", key)
    return by_spelling[get_close_matches(key, by_spelling, n=1, cutoff=0)[0]]


def require_known_key(key: str, valid_keys: Collection[str], origin: object) -> None:
    if key in valid_keys:
        return
    if nested_keys := [valid for valid in valid_keys if valid.startswith(f"{key}.")]:
        raise BarreleyeError(
            f"{origin}: {key} must be a mapping, with keys such as {nested_keys[0]}"
        )
    nearest = find_nearest_key(key, valid_keys)
    raise BarreleyeError(
        f"{origin}: {redact_value(key)} is not a known key; did you mean {nearest}?"
    )
