"""The sources that a service opens, their names, and the rig that it generates if it has none."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from barreleye.camera.rig import (
    FORMAT,
    Rig,
    find_camera_config,
    get_camera_config,
    resolve_source_addresses,
)
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import write_file
from barreleye.media.legacy_urls import is_tagged_legacy_name, match_legacy_labels
from barreleye.media.sources import Source, format_url_stem, list_sources
from barreleye.media.tls import TlsOptions
from barreleye.media.video import VideoFile
from barreleye.progress import log
from barreleye.service.rig_file import RigFile
from barreleye.service.yaml_edits import Document, get_child
from barreleye.storage.database import Database
from barreleye.urls import Url

MAX_CAMERAS = 256
_HEADER = "# Written by `barreleye serve`. URLs are redacted. Write secrets as ${NAME}.\n"


class Feed(NamedTuple):
    """A source, its display name, and its camera's index in the rig."""

    name: str
    entry: int
    source: Source


def list_rig_feeds(
    rig: Rig, path: Path, output_directory: Path, command_tls: TlsOptions
) -> list[Feed]:
    """Return one feed per camera: its first stream, or else its first video."""
    pairs, error_messages = [], []
    for entry, config in enumerate(rig.cameras):
        sources, error_message = [], f"{path}: {config.name} has no stream or video as its `source`"
        tls = command_tls | config.tls
        tls.read_certificates()  # a bad `ca_file` must fail now, not in a reconnection loop
        for address in (
            resolve_source_addresses(config, path) if set(config.addresses) - {"*"} else ()
        ):
            try:
                listed = list_sources(address, output_directory, lambda _: tls)  # noqa: B023
                sources += [source for source in listed if source.kind != "image"]
            except BarreleyeError as error:
                error_message = f"{path}: {config.name}: {error}"
        if sources:
            pairs.append((entry, min(sources, key=lambda source: source.kind != "stream")))
        else:
            error_messages.append(error_message)
    if not pairs:
        raise BarreleyeError(error_messages[0])
    for error_message in error_messages:
        log.warning("Skipped %s.", error_message)
    return _build_feeds(rig, pairs)


def list_source_feeds(rig: Rig, sources: Sequence[Source]) -> list[Feed]:
    entries = [rig.cameras.index(get_camera_config(rig.cameras, _get_address(s))) for s in sources]
    return _build_feeds(rig, list(zip(entries, sources, strict=True)))


def add_camera_tls(feed: Feed, rig: Rig) -> Feed:
    """Return `feed` with the TLS options of its camera in `rig` added."""
    tls = feed.source.tls | rig.cameras[feed.entry].tls
    return feed._replace(source=replace(feed.source, tls=tls))


def restore_legacy_names(feeds: Sequence[Feed], rig: Rig, database: Database) -> list[Feed]:
    """Rename `feeds` to the names under which version 0.5.0 stored their totals.

    Only feeds that share a rig entry have their URL's name in their own: `CAMERA (STEM)`.
    """
    aliases: dict[str, str] = database.read_state("feed aliases", {})
    stored_names = {name for (name,) in database.query("SELECT name FROM cameras")}
    for camera_name in {rig.cameras[feed.entry].name for feed in feeds}:
        new_feeds = {
            feed.source.name: feed
            for feed in feeds
            if isinstance(feed.source.name, Url)
            and feed.name == f"{camera_name} ({feed.source.output.stem})"
            and feed.name not in stored_names | aliases.keys()
        }
        prefix, unclaimed_names = f"{camera_name} (", stored_names - set(aliases.values())
        stems = {
            name[len(prefix) : -1]
            for name in unclaimed_names
            if name.startswith(prefix) and name not in database.read_state("feed names", ())
        }
        for stem, url in match_legacy_labels(stems, new_feeds, format_url_stem).items():
            aliases[new_feeds[url].name] = f"{prefix}{stem})"
    # A stem of this version looks like one of 0.5.0, so the names in use are recorded.
    names = {*database.read_state("feed names", ()), *(feed.name for feed in feeds)}
    database.save_states({"feed aliases": aliases, "feed names": sorted(names)})
    return [feed._replace(name=aliases.get(feed.name, feed.name)) for feed in feeds]


def select_playable(sources: Sequence[Source]) -> list[Source]:
    """Return the videos and streams. A single video must open; one of several may be down."""
    if not (selected := [source for source in sources if source.kind != "image"]):
        raise BarreleyeError(f"{sources[0].name} is an image; expected a video, a stream or a rig")
    if len(selected) > MAX_CAMERAS:
        raise BarreleyeError(f"{len(selected)} sources exceed the limit of {MAX_CAMERAS} cameras")
    if len(selected) == 1 and selected[0].kind == "video":
        with VideoFile(selected[0]):
            pass
    return selected


def _get_address(source: Source) -> str:
    is_file = source.kind == "video" and not source.is_url
    return Path(source.location).absolute().as_posix() if is_file else source.name


def _build_feeds(rig: Rig, pairs: Sequence[tuple[int, Source]]) -> list[Feed]:
    """Name the (rig index, source) `pairs`, independently of their order."""
    select_playable([source for _, source in pairs])
    uses = Counter(rig.cameras[entry].name for entry, _ in pairs)
    feeds: list[Feed] = []
    for entry, source in pairs:
        name = str(rig.cameras[entry].name)
        name = name if uses[name] == 1 else f"{name} ({source.output.stem})"
        feeds.append(Feed(_find_unused_name(name, [feed.name for feed in feeds]), entry, source))
    return feeds


def _find_unused_name(name: str, used_names: Iterable[str | None]) -> str:
    names = (name if number == 1 else f"{name} {number}" for number in count(1))
    return next(candidate for candidate in names if candidate not in used_names)


def _migrate_legacy_sources(rig: RigFile, sources: Sequence[Source]) -> None:
    """Replace each `source` that depends on the key of version 0.5.0 with the URL's name."""
    cameras = rig.rig.cameras
    indices = {
        camera.addresses[0]: index
        for index, camera in enumerate(cameras)
        if len(camera.addresses) == 1 and is_tagged_legacy_name(camera.addresses[0])
    }
    others = [camera for index, camera in enumerate(cameras) if index not in indices.values()]
    urls = [source.name for source in sources if isinstance(source.name, Url)]
    urls = [url for url in urls if indices and not find_camera_config(others, url)]
    matches = match_legacy_labels(indices, urls)
    if matches:
        document = Document(rig.reload())
        for label, url in matches.items():
            document.set_value(
                get_child(document.root, "cameras").value[indices[label]], "source", str(url)
            )
        rig.write(document.render_text())
    if len(matches) < min(len(indices), len(urls)):
        log.warning(
            "%s: cannot match %s to this command's URLs, which start as new cameras. If they are "
            "the same cameras, move each new entry's `source` to the old entry.",
            rig.path,
            format_list(
                [cameras[indices[label]].name for label in indices if label not in matches]
            ),
        )


def generate_rig(path: Path, sources: Sequence[Source], common_keys: Mapping[str, Any]) -> RigFile:
    """Write a rig for these sources, or update the last run's, keeping its drawings.

    `common_keys` apply to all cameras, such as `mount`.
    """
    rig = RigFile(path) if path.exists() else None
    if rig:
        _migrate_legacy_sources(rig, sources)
    cameras = rig.rig.cameras if rig else []
    names, matched, added = [camera.name for camera in cameras], set(), []
    for source in sources:
        try:
            matched.add(cameras.index(get_camera_config(cameras, _get_address(source))))
        except BarreleyeError:
            names.append(_find_unused_name(source.output.stem, names))
            added.append({"name": names[-1], "source": str(_get_address(source)), **common_keys})
    if rig is None:
        content = {"format": FORMAT, "cameras": added}
        write_file(path, _HEADER + yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
        return RigFile(path)
    document = Document(text := rig.reload())
    entries = get_child(document.root, "cameras")
    for index in matched:
        for key, value in common_keys.items():
            document.set_value(entries.value[index], key, value)
    for entry in added:
        document.append_entry(entries, entry)
    if document.render_text() != text:
        rig.write(document.render_text())
    return RigFile(path)
