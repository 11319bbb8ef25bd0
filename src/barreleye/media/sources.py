"""Expansion of source arguments into images, videos and streams, each with an output path."""

import codecs
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, count, takewhile
from pathlib import Path
from typing import Literal
from urllib.request import url2pathname

import av
from av.container import InputContainer

from barreleye.errors import BarreleyeError, format_list
from barreleye.files import PathLike
from barreleye.media.containers import list_video_streams, open_container
from barreleye.media.images import IMAGE_SUFFIXES, is_image
from barreleye.media.tls import TlsOptions
from barreleye.media.url_keys import load_key
from barreleye.progress import log
from barreleye.urls import Url, is_url


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


VIDEO_SUFFIXES = _parse_suffixes(
    "264 265 3g2 3gp asf avi dav flv gif h264 h265 hevc m2ts m4v mjpeg mjpg mkv mov mp4 mpeg mpg "
    "mts mxf ogv ts vob webm wmv"
)
_SIDECAR_SUFFIXES = _parse_suffixes(
    "7z aac bdm cache chm cpi csv db db-shm db-wal dll doc docx exe flac gz h5 htm html ico idx "
    "index ini json jsonl lnk log m4a md mp3 mpl npy npz onnx parquet pdf pickle pkl pt pth pyc "
    "rar safetensors smi sqlite sqlite3 srt tar thm txt wav xls xlsx xml xmp yaml yml zip"
)
_GLOB = re.compile(r"[*?[]")

ANNOTATED_COMMENT = "Annotated by barreleye"  # the tag of a video with drawn detections
TRACK_SUFFIX = re.compile(r"#([2-9]|[1-9]\d)$")  # in the name of a file's later video tracks

SourceLike = PathLike | int


@dataclass(frozen=True)
class Source:
    """An image, a video or a stream.

    `location` is a path, a webcam's number, or a `Url`, which prints without its secrets.
    `output` is relative to the output directory. `tls` applies to a `Url`. `track` is the
    index among a file's video tracks.
    """

    kind: Literal["image", "video", "stream"]
    location: str
    output: Path
    tls: TlsOptions = field(default=TlsOptions(), repr=False)
    track: int = 0

    @property
    def name(self) -> str:
        """A name without secrets, unique among the results of one `list_sources` call."""
        return f"{self.location}#{self.track + 1}" if self.track else self.location

    @property
    def is_url(self) -> bool:
        return isinstance(self.location, Url)


def list_sources(
    sources: SourceLike | Iterable[SourceLike],
    output_directory: Path | None = None,
    get_tls_options: Callable[[Url], TlsOptions] = lambda _: TlsOptions(),
) -> list[Source]:
    """Expand paths, directories, globs, webcam numbers and URLs into unique sources.

    Directories are searched recursively and through symlinks, except for hidden files and the
    output directory, whose key also tags the names of URLs. A file that could be an image or a
    recording is a source even if it is unreadable. Each video track of a file is a source. An
    earlier run's annotated videos are skipped, unless there is nothing else. `get_tls_options` is
    called for each URL.

    >>> [source.kind for source in list_sources(["clip.mp4", 0])]
    ['video', 'stream']
    """
    unique_sources: dict[str, Source] = {}
    for item in [sources] if isinstance(sources, str | int | os.PathLike) else sources:
        if isinstance(item, str) and is_url(item.strip()) and not item.startswith("file://"):
            if Url(item).is_name:
                raise BarreleyeError(f"{item} is a redacted name; expected the camera's full URL")
            if (address := Url(item).reveal()) not in unique_sources:
                names = {source.name for source in unique_sources.values()}
                key = load_key(output_directory)
                urls = (Url(item, key, number) for number in count(1))
                url = next(url for url in urls if url not in names)
                unique_sources[address] = _build_remote_source(url, get_tls_options(url))
            continue
        text = str(item)
        if text.startswith("file://"):
            text = url2pathname(text.removeprefix("file://"))
        for source in _list_local_sources(text, output_directory and output_directory.resolve()):
            unique_sources.setdefault(os.path.abspath(source.location), source)  # noqa: PTH100
    if not unique_sources:
        raise BarreleyeError("expected at least one source, got none")
    return _assign_unique_outputs(_expand_videos(unique_sources.values()))


def _expand_videos(sources: Iterable[Source]) -> list[Source]:
    """Return `sources` with one per video track, and without annotated videos."""
    expanded, annotated = [], []
    for source in sources:
        track_count, is_annotated = 1, False
        if source.kind == "video" and not source.is_url:
            # A file that does not open is reported when it is read.
            with suppress(av.FFmpegError), open_container(source.location) as container:
                if container.format.name != "hls":  # whose streams are renditions of one video
                    track_count = max(1, len(list_video_streams(container)))
                is_annotated = _is_annotated(container, Path(source.location))
        if is_annotated:
            annotated.append(source)
        else:
            expanded += [replace(source, track=track) for track in range(track_count)]
    if expanded and annotated:
        names = format_list([source.name for source in annotated], 3)
        log.warning("Skipped the annotated videos of an earlier run: %s.", names)
    return expanded or annotated


def _is_annotated(container: InputContainer, path: Path) -> bool:
    if comment := container.metadata.get("comment"):
        return comment == ANNOTATED_COMMENT
    # Version 0.5.0 wrote no tag. x264 stores its settings in the first packet.
    if path.suffix != ".mp4" or not any((p / "detections.jsonl").exists() for p in path.parents):
        return False
    packet = bytes(next(container.demux(), b""))
    return all(setting in packet for setting in (b" subme=1 ", b" bframes=0 ", b" crf=24.0 "))


def format_url_stem(name: str) -> str:
    """Return a file name stem for a URL's name, such as `192-0-2-7-1f0c9a4e`."""
    return re.sub(r"\W+", "-", name.partition("://")[2]).strip("-")[-80:]


def _build_remote_source(url: Url, tls: TlsOptions) -> Source:
    kind: Literal["video", "stream"] = "video" if _is_remote_file(url, tls) else "stream"
    return Source(kind, url, Path(format_url_stem(url)), tls)


def _is_remote_file(url: Url, tls: TlsOptions) -> bool:
    """Return whether `url` has a size and a duration. Live URLs also end in `.flv` or `.mp4`."""
    if url.scheme not in ("http", "https") or url.suffix not in VIDEO_SUFFIXES | {".m3u8"}:
        return False
    try:
        with open_container(url, {"analyzeduration": "500000"}, tls=tls) as container:
            if container.format.name == "mpjpeg" or not container.duration:
                return False
            return bool(container.size) or container.format.name == "hls"
    except av.FFmpegError:
        return False


def _list_local_sources(text: str, excluded_directory: Path | None) -> list[Source]:
    path = Path(text)
    if text.startswith(("/dev/video", "/dev/v4l/")) or (text.isdecimal() and not path.exists()):
        return [Source("stream", text, Path(f"camera{path.name.removeprefix('video')}"))]
    if os.path.isfile(path):  # noqa: PTH113  (a name that is too long raises in pathlib)
        return [_build_file_source(path, path.parent)]
    if os.path.isdir(path):  # noqa: PTH112
        root, files = path, list(_walk_files(path, {excluded_directory} - {path.resolve()}))
    elif re.search(r":.*@|[?&_]\w+=", text) and not glob.glob(text):  # noqa: PTH207
        raise BarreleyeError(
            "a source is neither a file nor a URL; a camera's URL needs a scheme, like rtsp://"
        )
    elif _GLOB.search(text):
        root = Path(*takewhile(lambda part: not _GLOB.search(part), path.parts))
        files, visited = [], {excluded_directory}
        has_exclusion = excluded_directory not in (None, root.resolve())
        for match in map(Path, sorted(glob.glob(text, recursive=True), key=get_natural_sort_key)):  # noqa: PTH207
            if not (has_exclusion and match.resolve().is_relative_to(str(excluded_directory))):
                files += _walk_files(match, visited) if match.is_dir() else [match]
    else:
        raise BarreleyeError(f"{text}: no such file or directory")
    includes_hidden = path.name.startswith(".") and _GLOB.search(path.name)
    sidecars = dict.fromkeys(
        file for file in files if (file.name[0] == "." and not includes_hidden) or _is_sidecar(file)
    )
    if not (sources := [_build_file_source(file, root) for file in files if file not in sidecars]):
        raise BarreleyeError(f"{text}: contains no images or videos")
    if sidecars:
        log.info(
            "Skipped hidden files, and files that are not images or videos: %s.",
            _format_by_suffix(list(sidecars)),
        )
    return sources


def _walk_files(directory: Path, visited: set[Path | None]) -> Iterator[Path]:
    """Yield the files under `directory`, and the subdirectories that are hidden or unreadable."""
    errors: list[OSError] = []
    for parent, subdirectories, names in os.walk(
        directory, onerror=errors.append, followlinks=True
    ):
        if (real_path := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        names += [name for name in subdirectories if name[0] == "."]
        subdirectories[:] = sorted(
            (name for name in subdirectories if name[0] != "."), key=get_natural_sort_key
        )
        yield from (Path(parent, name) for name in sorted(names, key=get_natural_sort_key))
    yield from (Path(error.filename) for error in errors)


def get_natural_sort_key(name: str) -> list[str]:
    """Return a sort key that orders `frame2` before `frame10`."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _is_sidecar(path: Path) -> bool:
    """Return whether the file cannot be media, judging by its name or by text or empty content."""
    suffix = path.suffix.lower()
    if suffix in _SIDECAR_SUFFIXES or path.is_fifo() or path.name == "lost+found":
        return True
    if suffix in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
        return False
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError:
        return False
    return start.startswith((b"SQLite", codecs.BOM_UTF16_LE)) or not re.search(
        rb"[\x00-\x08]", start
    )


def _format_by_suffix(files: Sequence[Path]) -> str:
    """List the first few `files` of each suffix, so that many label files hide no other file."""
    by_suffix: dict[str, list[Path]] = {}
    for file in files:
        by_suffix.setdefault(file.suffix.lower(), []).append(file)
    return "; ".join(format_list(group, 3) for group in by_suffix.values())


def _build_file_source(path: Path, root: Path) -> Source:
    suffix = path.suffix.lower()
    is_still_image = suffix in IMAGE_SUFFIXES or (suffix not in VIDEO_SUFFIXES and is_image(path))
    relative_path = path.relative_to(root)
    output = (
        Path(path.resolve().name)
        if ".." in relative_path.parts or not relative_path.name
        else relative_path
    )
    return Source("image" if is_still_image else "video", str(path), output)


def _assign_unique_outputs(sources: Sequence[Source]) -> list[Source]:
    """Make the outputs unique: by their parent directories, or else by a number."""
    files = [source for source in sources if source.kind != "stream" and not source.is_url]
    if len({(str(file.output).casefold(), file.track) for file in files}) < len(files):
        absolute = {file: Path(os.path.abspath(file.location)) for file in files}  # noqa: PTH100
        root = os.path.commonpath([path.parent for path in absolute.values()])
        sources = [
            replace(source, output=absolute[source].relative_to(root))
            if source in absolute
            else source
            for source in sources
        ]
    used_outputs, renamed_sources = set(), []
    for source in sources:
        path, suffix = source.output, ".mp4"
        if source.kind == "image":
            suffix = path.suffix if path.suffix.lower() in (".png", ".jpg", ".jpeg") else ".jpg"
        stems = chain([path.stem], (f"{path.stem}-{number}" for number in count(2)))
        candidates = (source.output.with_name(stem + suffix) for stem in stems)
        path = next(each for each in candidates if str(each).casefold() not in used_outputs)
        used_outputs.add(str(path).casefold())
        renamed_sources.append(replace(source, output=path))
    return renamed_sources
