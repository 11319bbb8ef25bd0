"""Matching a file's path against the `source` patterns of a rig's cameras."""

import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import Path

from barreleye.media.sources import TRACK_SUFFIX


class PathMatch(IntEnum):
    """How specifically a pattern matches a path."""

    NONE = 0
    PARENT = 1  # only with the names of the rig's own directory and its parents
    WILDCARD = 2  # from the rig's directory, by a pattern that starts with *
    LITERAL = 3  # from the rig's directory, by any other pattern
    TRACK = 4  # by a pattern that names the video track, such as *.insv#2


def match_path(source: str, pattern: str, rig_directory: Path | None) -> PathMatch:
    """Match `source` against `pattern`, ignoring case. `*` also matches across directories.

    A relative pattern matches the end of the path from `rig_directory` to `source`.
    """
    source, pattern = source.replace("\\", "/"), pattern.replace("\\", "/")
    if (track := TRACK_SUFFIX.search(source)) and not pattern.endswith(track[0]):
        source, track = source[: track.start()], None
    absolute_path = relative_path = Path(source).absolute().as_posix()
    with suppress(ValueError):  # the path is empty, or on another drive
        relative_path = Path(os.path.relpath(source, rig_directory)).as_posix()
    if _ends_with(relative_path, posixpath.normpath(pattern)) or (
        Path(pattern).is_absolute() and _ends_with(absolute_path, pattern)
    ):
        if track:
            return PathMatch.TRACK
        return PathMatch.WILDCARD if pattern.startswith("*") else PathMatch.LITERAL
    # If the rig's directory has the pattern's first directory, the pattern means that one.
    first_directory = pattern.partition("/")[0]
    is_below_rig = not relative_path.startswith("../")
    if is_below_rig and rig_directory and (rig_directory / first_directory).is_dir():
        return PathMatch.NONE
    is_match = _ends_with(source, pattern) or _ends_with(absolute_path, pattern)
    return PathMatch.PARENT if is_match else PathMatch.NONE


def _ends_with(path: str, pattern: str) -> bool:
    """Return whether `pattern` matches `path`, or its end from any directory on."""
    path, pattern = f"/{path.lower()}", f"/{pattern.lower()}"
    return path.endswith(pattern) or fnmatchcase(path, f"*{pattern}")


def select_match(matches: Sequence[PathMatch]) -> int | None:
    """Return the index of the first match, or None.

    A `TRACK` match outranks all others, and a `LITERAL` one outranks those of type `PARENT`.
    """
    min_match = {PathMatch.TRACK: PathMatch.TRACK, PathMatch.LITERAL: PathMatch.WILDCARD}.get(
        max(matches, default=PathMatch.NONE), PathMatch.PARENT
    )
    return next((index for index, match in enumerate(matches) if match >= min_match), None)
