"""`serve`: live cameras in the browser, over MQTT and webhooks, and for Prometheus."""

import json
from collections.abc import Iterable
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from barreleye.analytics.intervals import parse_interval
from barreleye.analytics.overwrite import open_live_database
from barreleye.api.load import get_camera_configs
from barreleye.api.options import (
    CameraOptions,
    DetectorOptions,
    ShapePoints,
    expand_options,
    require_positive,
    to_list,
)
from barreleye.api.streams import list_command_sources
from barreleye.api.track import load_for_tracking, load_worker_detector
from barreleye.camera.config import CameraConfig
from barreleye.camera.lens import Lens
from barreleye.detectors.registry import ModelLike
from barreleye.errors import BarreleyeError, require_extra
from barreleye.files import PathLike, expand_variables, lock_directory, require_output_directory
from barreleye.geometry.letterbox import Size
from barreleye.media.sources import SourceLike
from barreleye.media.tls import build_tls_options
from barreleye.media.url_keys import load_key, save_key
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.live_workers import WorkerConfig, choose_worker_count
from barreleye.progress import log
from barreleye.service.feeds import (
    Feed,
    add_camera_tls,
    generate_rig,
    list_rig_feeds,
    list_source_feeds,
    restore_legacy_names,
    select_playable,
)
from barreleye.service.rig_file import RigFile
from barreleye.storage.database import DATABASE_NAME, convert_database_errors
from barreleye.urls import is_url

if TYPE_CHECKING:
    from barreleye.service.server import Server

_RIG_SUFFIXES = (".yaml", ".yml", ".json")


@expand_options
def serve(
    sources: SourceLike | Iterable[SourceLike] = (),
    output: PathLike = "barreleye-serve",
    *,
    host: str = "127.0.0.1",
    port: int = 8360,
    token: str | None = None,
    allow_hosts: Iterable[str] = (),
    mqtt: str | None = None,
    webhooks: str | Iterable[str] = (),
    keep_days: float = 30.0,
    keep_mb: float = 1000.0,
    lines: ShapePoints = None,
    zones: ShapePoints = None,
    bays: ShapePoints = None,
    drawn_at: Size | None = None,
    interval: str | float | timedelta = "15m",
    model: ModelLike | None = None,
    fps: float | None = None,
    media: bool = True,
    loop: bool = True,
    wait: bool = True,
    workers: int | None = None,
    ca_file: PathLike | None = None,
    insecure: bool = False,
    **options: Unpack[DetectorOptions],
) -> Server:
    """Track and count on live cameras, and serve a web page and a JSON API until interrupted.

    Arguments that are not listed are as for `track`.

    Args:
        sources: A rig file, or streams, webcams and videos.
        output: The directory for the database, and for a generated rig if there is no other.
        host, port: The address to listen on. Port 0 selects a free port.
        token: The access token; by default BARRELEYE_TOKEN. One is generated if `host` is not a
            loopback address.
        allow_hosts: Additional `Host` names to accept, such as a reverse proxy's.
        mqtt: A broker, as mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/PREFIX].
        webhooks: URLs to which each event is POSTed.
        keep_days, keep_mb: The age and total size beyond which old data is deleted.
        media: Store a snapshot with each event.
        loop: Repeat videos. If false, each plays once and no frame is skipped.
        wait: If false, return the running `Server` immediately.
        workers: The number of processes that detect, at most one per camera; 0 detects in this
            process. By default there are workers from four cameras on.
        ca_file, insecure: As for `stream`. They also apply to the broker and the webhooks.

    >>> barreleye.serve("rig.yaml", "out", mqtt="mqtt://localhost")
    """
    require_extra("serve", "serve")
    from barreleye.service.auth import build_access_policy
    from barreleye.service.mqtt import Mqtt, parse_broker_address
    from barreleye.service.server import Server, open_listener
    from barreleye.service.service import ExtraShapes, Service, ServiceConfig
    from barreleye.service.webhooks import create_webhooks, parse_webhook_url
    from barreleye.service.workspace import Workspace

    require_positive(fps=fps, keep_days=keep_days, keep_mb=keep_mb)
    if workers is not None and workers < 0:
        raise BarreleyeError(f"--workers must be 0 or more, got {workers}")
    if workers and callable(model):
        raise BarreleyeError("workers must be 0 if model is a function, which they cannot load")
    for key in ("classes", "rename"):  # workers need picklable values, which a generator is not
        if not isinstance(value := options.get(key), str | None):
            options[key] = to_list(value)
    output_directory, interval_seconds = Path(output), parse_interval(interval)
    require_output_directory(output_directory)
    broker = None if mqtt is None else parse_broker_address(expand_variables(mqtt, "--mqtt"))
    webhook_urls = [
        parse_webhook_url(expand_variables(url, "--webhook")) for url in to_list(webhooks)
    ]
    source_arguments = to_list(sources)
    if len(source_arguments) == 1 and _is_rig(source_arguments[0]) and options.get("rig") is None:
        options["rig"] = source_arguments.pop()
    elif any(map(_is_rig, source_arguments)):
        raise BarreleyeError("expected one rig file, or else sources and --rig FILE")
    tls, source_list = build_tls_options(ca_file, insecure), []
    if source_arguments or not options.get("rig"):
        source_list = list_command_sources(
            source_arguments, output_directory, options.get("rig"), ca_file, insecure
        )
        source_list = select_playable(source_list)

    def add_shapes(config: CameraConfig) -> CameraConfig:
        return config.add_shapes(lines, zones, bays, drawn_at)

    for config in get_camera_configs(options):
        add_shapes(config)
    with ExitStack() as resources:
        listener = resources.enter_context(open_listener(host, port))
        feeds: list[Feed] = []
        if path := options.get("rig"):
            rig = RigFile(Path(path))
            if source_list:
                feeds = list_source_feeds(rig.rig, source_list)
            else:
                feeds = list_rig_feeds(rig.rig, rig.path, output_directory, tls)
        detector, conf = load_for_tracking(model, options)
        resources.enter_context(lock_directory(output_directory))
        resources.enter_context(convert_database_errors(output_directory / DATABASE_NAME))
        database = resources.enter_context(closing(open_live_database(output_directory)))
        if webhook_urls or any(
            source.is_url for source in source_list or (feed.source for feed in feeds)
        ):
            save_key(output_directory, load_key(output_directory))
        if not feeds:
            rig = generate_rig(
                output_directory / "rig.yaml", source_list, _build_camera_keys(options)
            )
            feeds = list_source_feeds(rig.rig, source_list)
            feeds = [add_camera_tls(feed, rig.rig) for feed in feeds]
        feeds = restore_legacy_names(feeds, rig.rig, database)
        access = build_access_policy(listener, host, token, to_list(allow_hosts), output_directory)
        key = json.dumps([lines, zones, bays, drawn_at], default=np.ndarray.tolist)
        extra = ExtraShapes(key, add_shapes, not path) if lines or zones or bays else None
        worker_config = _configure_workers(workers, len(feeds), detector, model, options)
        service_config = ServiceConfig(
            conf, interval_seconds, fps, media, loop, keep_days, keep_mb, worker_config
        )
        service = Service(detector, rig, feeds, database, service_config, extra)
        service.outboxes += create_webhooks(service.event_log, webhook_urls, tls | rig.rig.tls)
        if broker:
            publisher = Mqtt(
                service.event_log,
                broker,
                service.get_status,
                tls | rig.rig.tls,
                service.get_labels,
                media,
            )
            service.outboxes.append(publisher)
            log.info("MQTT topics start with %s/", publisher.prefix)
        workspace = Workspace(database, output_directory, media, service)
        server = Server(workspace, listener, access, resources)
    if wait:
        server.run_until_stopped()
    return server


def _configure_workers(
    worker_count: int | None,
    camera_count: int,
    detector: Detector,
    model: ModelLike | None,
    options: DetectorOptions,
) -> WorkerConfig | None:
    """Return the workers that load `detector` from `model` and `options`, or None for no worker."""
    if worker_count is None:
        worker_count = choose_worker_count(detector.predictor, camera_count)
    # Workers get each camera's config with its frames, and feedback is applied in this process.
    worker_options: Any = {
        k: v for k, v in options.items() if k not in CameraOptions.__optional_keys__
    }
    load = partial(load_worker_detector, model, worker_options | {"feedback": False})
    return WorkerConfig(min(worker_count, camera_count), load) if worker_count else None


def _is_rig(source: SourceLike) -> bool:
    return not is_url(source) and str(source).lower().endswith(_RIG_SUFFIXES)


def _build_camera_keys(options: DetectorOptions) -> dict[str, Any]:
    """Return the camera options as the keys of a rig's camera entry."""
    [config], lens = get_camera_configs(options), options.get("lens")
    keys: dict[str, Any] = {"lens": config.lens, "mount": config.mount, "height": config.height}
    if isinstance(lens, Lens):
        keys["lens"] = lens.model_dump(mode="json")
    elif isinstance(config.lens, Lens):
        keys["lens"] = Path(str(lens)).absolute().as_posix()
    return {key: value for key, value in keys.items() if value is not None}
