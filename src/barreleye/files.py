"""Reading users' text files within limits, and writing files atomically."""

import gc
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree.ElementTree import Element, ParseError

import defusedxml.ElementTree
import yaml

from barreleye import limits
from barreleye.errors import BarreleyeError, redact_value, summarize_error

PathLike = str | os.PathLike[str]

LOCK_FILE_NAME = ".lock"


def require_file(path: Path, max_bytes: int) -> None:
    """Raise unless `path` is a file of at most `max_bytes`."""
    if not path.is_file():
        raise BarreleyeError(f"{path}: {'is not a file' if path.exists() else 'no such file'}")
    if path.stat().st_size > max_bytes:
        raise BarreleyeError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB")


def read_json(
    path: Path,
    max_bytes: int = limits.SETTINGS_FILE_BYTES,
    convert: Callable[[dict[str, Any]], Any] | None = None,
) -> Any:
    """Parse a UTF-8, UTF-16 or UTF-32 JSON file. `convert` is the parser's `object_hook`."""
    require_file(path, max_bytes)
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        del data  # do not keep a large file in memory twice
        return json.loads(text, object_hook=convert)
    except RecursionError:
        raise BarreleyeError(f"{path}: nested past the limit of about 1,000 levels") from None
    except ValueError as error:
        raise BarreleyeError(f"{path}: not valid JSON: {summarize_error(error)}") from None


def read_text(path: Path, max_bytes: int = limits.SETTINGS_FILE_BYTES) -> str:
    """Read a UTF-8 file of at most `max_bytes`, without its byte order mark."""
    require_file(path, max_bytes)
    return "".join(iter_text_lines(path, max_bytes))


def iter_text_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Yield the lines of a UTF-8 file of any size. `max_bytes` limits each line."""
    require_file(path, sys.maxsize)
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(max_bytes + 1):
                if len(line) > max_bytes:
                    raise BarreleyeError(
                        f"{path}: a line is past the limit of {max_bytes >> 20} MiB"
                    )
                yield line
    except UnicodeDecodeError:
        raise BarreleyeError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def parse_yaml(text: str, origin: object, as_text: bool = False) -> Any:
    """Parse `text` safely, rejecting duplicate keys. `origin` names it in error messages.

    With `as_text`, scalars stay strings, so a class named `no` or `010` keeps its name.
    """
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.NESTING_DEPTH:
                raise BarreleyeError(f"{origin}: nested past the limit of {limits.NESTING_DEPTH}")
        root = yaml.compose(text, yaml.SafeLoader)
        if _count_expanded_values(root, {}) > limits.YAML_VALUES:
            raise BarreleyeError(
                f"{origin}: expands past the limit of {limits.YAML_VALUES:,} values"
            )
        _require_unique_keys(root, origin)
        return yaml.load(text, yaml.BaseLoader if as_text else yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, RecursionError) as error:
        raise BarreleyeError(f"{origin}: not valid YAML: {_describe_yaml_error(error)}") from None


def _describe_yaml_error(error: Exception) -> str:
    """Return the error and its position. PyYAML's message would quote passwords in the text."""
    if isinstance(error, yaml.reader.ReaderError):
        return f"a control character at position {error.position}"
    if not isinstance(error, yaml.MarkedYAMLError):
        return "a value does not match its type tag, or is recursive"
    parts = []
    for message, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if message:
            # Redact all quoted text except YAML punctuation and token names.
            message = re.sub(r"""(?<!\w)(['"])(.*?)\1(?!\w)""", _redact_quoted_text, message)
            parts.append(f"{message} at line {mark.line + 1}" if mark else message)
    return ", ".join(parts)


def _redact_quoted_text(quoted: re.Match[str]) -> str:
    return quoted[0] if re.fullmatch(r"[-:,?`%@\[\]{}]|\\t|<[a-z ]+>", quoted[2]) else "'***'"


def _require_unique_keys(node: yaml.Node | None, origin: object) -> None:
    """Raise for a duplicate key, of which PyYAML would silently keep the last value."""
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _require_unique_keys(child, origin)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, child in node.value:
            line = key.start_mark.line + 1
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in lines:
                    raise BarreleyeError(
                        f"{origin}: the key `{redact_value(key.value)}` is given twice, on lines "
                        f"{lines[key.value]} and {line}; is a new item's dash missing?"
                    )
                lines[key.value] = line
            _require_unique_keys(child, origin)


def expand_variables(text: str, origin: object) -> str:
    """Replace each `${NAME}` with its environment variable, percent-encoded in URL credentials.

    `origin` names `text` in the error for an unset variable.
    """

    def substitute_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise BarreleyeError(f"{origin}: the environment variable {match[1]} is not set")
        before, after = text[: match.start()], text[match.end() :]
        in_user_info = "://" in before and re.match("[^/=]*@", after)
        if in_user_info or before.endswith("="):
            return quote(os.environ[match[1]], safe=":", errors="surrogateescape")
        return os.environ[match[1]]

    return re.sub(r"\$\{([A-Za-z_]\w*)\}", substitute_variable, text)


def _count_expanded_values(node: yaml.Node | None, cache: dict[int, int]) -> int:
    """Count the values under `node` with aliases expanded. `cache` is keyed by node id."""
    if not isinstance(node, yaml.CollectionNode):
        return 1
    if id(node) not in cache:
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        cache[id(node)] = 1 + sum(_count_expanded_values(child, cache) for child in children)
    return cache[id(node)]


def iter_xml_children(path: Path, max_bytes: int) -> Iterator[Element]:
    """Yield each child of the root element, then release it to bound memory use."""
    require_file(path, max_bytes)
    open_elements: list[Element] = []
    try:
        with path.open("rb") as file:
            for event, element in defusedxml.ElementTree.iterparse(file, ("start", "end")):
                if event == "start":
                    open_elements.append(element)
                    if len(open_elements) > limits.NESTING_DEPTH:
                        raise BarreleyeError(
                            f"{path}: nested past the limit of {limits.NESTING_DEPTH}"
                        )
                elif open_elements.pop() is element and len(open_elements) == 1:
                    yield element
                    open_elements[0].remove(element)
    except defusedxml.DefusedXmlException:
        raise BarreleyeError(f"{path}: declares XML entities, of which the limit is none") from None
    except (ParseError, LookupError, ValueError) as error:
        raise BarreleyeError(f"{path}: not valid XML: {summarize_error(error)}") from None


def read_xml(path: Path, max_bytes: int = limits.SETTINGS_FILE_BYTES) -> Element:
    """Parse an XML file into an element that has the children of its root."""
    root = Element("root")
    root.extend(list(iter_xml_children(path, max_bytes)))
    return root


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` on success. `path` must be new or empty."""
    require_output_directory(path)
    if path.is_dir() and any(path.iterdir()):
        raise BarreleyeError(f"{path} is not empty; choose a new output directory")
    target = path.resolve()
    temp_path = target.with_name(f".{target.name[:100]}.{os.getpid()}.partial")
    temp_path.mkdir(parents=True)
    try:
        yield temp_path
        if target.is_dir():  # it may be the working directory or a mount point, so keep it
            for child in temp_path.iterdir():
                shutil.move(child, target)
        else:
            temp_path.rename(target)
    finally:
        shutil.rmtree(temp_path, ignore_errors=True)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    _reject_url_output(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name[:100]}.{os.getpid()}.partial")
    try:
        yield temp_path
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes, *, durable: bool = False) -> None:
    """Write atomically. With `durable`, also fsync, so that the file survives a power loss."""
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    """Write `content` as JSON, atomically. NaN and infinity raise `ValueError`."""
    write_file(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def claim_outputs(outputs: Iterable[Path], inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise if `outputs` include one of `inputs`, or any existing file without `overwrite`.

    Call this before any work starts.
    """
    outputs = list(outputs)
    if outputs:
        _reject_url_output(outputs[0])
    existing_paths = [path for path in outputs if path.exists()]
    input_paths = {path.resolve() for path in inputs} if existing_paths else set()
    for path in existing_paths:
        if path.resolve() in input_paths:
            raise BarreleyeError(
                f"{path} is an input and would be overwritten; choose another output"
            )
        if path.is_dir():
            raise BarreleyeError(
                f"{path} is a directory, but the output must be a file; choose another output"
            )
    if existing_paths and not overwrite:
        raise BarreleyeError(
            f"{existing_paths[0]} exists already; choose another output, or add --overwrite"
        )


def require_output_directory(path: Path) -> None:
    """Raise if `path` is a URL, or if it or one of its parents is a file."""
    _reject_url_output(path)
    nearest = next(
        candidate for candidate in (path, *path.absolute().parents) if candidate.exists()
    )
    if not nearest.is_dir():
        raise BarreleyeError(
            f"{nearest} is a file, but the output needs a directory; choose another output"
        )


def _reject_url_output(path: Path) -> None:
    """`Path` collapses `rtsp://` to `rtsp:/`, which would be a directory named after a password."""
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):(/|\Z)", path.as_posix()):
        raise BarreleyeError(f"-o must be a local path, got a URL with the scheme {scheme[1]}")


@contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Lock `directory` against other processes, waiting up to `timeout` seconds.

    The operating system releases the lock if this process is killed. A directory that was created
    for the lock is removed again if it stays empty.
    """
    from filelock import FileLock, Timeout

    require_output_directory(directory)
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK_FILE_NAME, thread_local=False).acquire(timeout)
    except Timeout:
        raise BarreleyeError(
            f"{directory} is in use by another command; wait for it, or choose another directory"
        ) from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows cannot remove an open file
                    (directory / LOCK_FILE_NAME).unlink()
    finally:
        with suppress(OSError):
            for path in new_directories:
                path.rmdir()


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the garbage collector, which is slow on the many acyclic objects of parsed JSON."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
