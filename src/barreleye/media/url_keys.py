"""Storage of the HMAC key that tags URL names.

A directory that stores names also stores their key, so the names survive a move to another
machine. A new directory gets the cache's key, so that one machine's outputs agree on the names.
"""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from barreleye.files import replace_atomically
from barreleye.urls import Url

if TYPE_CHECKING:
    from barreleye.media.sources import Source

KEY_FILE_NAME = ".url-tags.key"


def get_key_cache_directory() -> Path:
    """Return `BARRELEYE_CACHE`, or else `~/.cache/barreleye`."""
    # Path.expanduser raises if the user has no home directory.
    return Path(os.environ.get("BARRELEYE_CACHE") or os.path.expanduser("~/.cache/barreleye"))  # noqa: PTH111


def read_key(directory: Path, file_name: str = KEY_FILE_NAME) -> bytes | None:
    """Return the key in `directory`, or None if it has no readable key."""
    with suppress(OSError):
        return (directory / file_name).read_bytes() or None
    return None


def load_key(directory: Path | None = None) -> bytes:
    """Return the key in `directory`, or else the cache's key, which is created on first use."""
    return (directory and read_key(directory)) or _load_cached_key(get_key_cache_directory())


@cache
def _load_cached_key(directory: Path) -> bytes:
    key = secrets.token_bytes(32)
    with suppress(OSError):  # with a read-only cache, the key lasts for this process
        save_key(directory, key)
    return read_key(directory) or key


def save_key(directory: Path, key: bytes) -> None:
    """Write `key`, readable by its owner only, unless `directory` already has one."""
    if read_key(directory) is None:
        with replace_atomically(directory / KEY_FILE_NAME) as temp_path:
            temp_path.touch(0o600)
            temp_path.write_bytes(key)


@contextmanager
def store_key(directory: Path | None, sources: Iterable[Source]) -> Iterator[None]:
    """Save the key of the URLs among `sources` in `directory`, for a job that writes there.

    If the job leaves no other file, the key is removed again, and so is a directory created for it.
    """
    key = next((source.name.key for source in sources if isinstance(source.name, Url)), None)
    if directory is None or key is None or read_key(directory):
        yield
        return
    is_new_directory = not directory.exists()
    save_key(directory, key)
    try:
        yield
    finally:
        with suppress(OSError):
            if [path.name for path in directory.iterdir()] == [KEY_FILE_NAME]:
                (directory / KEY_FILE_NAME).unlink()
                if is_new_directory:
                    directory.rmdir()
