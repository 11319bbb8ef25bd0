"""Matching the URL names in saved detections to a rig's cameras."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from barreleye.camera.config import CameraConfig
from barreleye.camera.rig import expand_pattern
from barreleye.datasets.detections import read_records
from barreleye.media.legacy_urls import match_legacy_labels, read_legacy_key
from barreleye.media.url_keys import read_key
from barreleye.urls import Url, is_url


def add_stored_names(cameras: Sequence[CameraConfig], paths: Sequence[Path]) -> list[CameraConfig]:
    """Return `cameras`, with the names that the JSONL files `paths` use for their URLs added.

    A name depends on the key in its file's directory. Version 0.5.0 stored no key there.
    """
    urls = [_list_urls(camera) for camera in cameras]
    if not any(urls):
        return list(cameras)
    keys = {path: read_key(path.parent) for path in paths}
    legacy_names: dict[str, Url] = {}
    if read_legacy_key() is None:  # with that key, `config_for` recognizes the names
        labels = _read_url_names(path for path in paths if keys[path] is None)
        legacy_names = match_legacy_labels(labels, (url for group in urls for url in group))
    extended_cameras = []
    for camera, camera_urls in zip(cameras, urls, strict=True):
        names = [str(Url(url, key)) for url in camera_urls for key in set(keys.values()) if key]
        names += [name for name, url in legacy_names.items() if url in camera_urls]
        extended_cameras.append(replace(camera, addresses=(*camera.addresses, *names)))
    return extended_cameras


def _list_urls(camera: CameraConfig) -> list[Url]:
    # Any key gives each URL a distinct name, by which `Url`s are compared.
    patterns = map(expand_pattern, camera.addresses)
    return [Url(pattern, b"") for pattern in patterns if is_url(pattern)]


def _read_url_names(paths: Iterable[Path]) -> set[str]:
    records = (record for path in paths for _, record in read_records(path))
    names = {str(record.get("source")) for record in records if isinstance(record, dict)}
    return set(filter(is_url, names))
