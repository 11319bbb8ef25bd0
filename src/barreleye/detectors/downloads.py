"""Download third-party weights, verify their checksums and cache them."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import platformdirs

from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import replace_atomically
from barreleye.progress import log

YOLOX_RELEASE_URL = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/"
DETR = "facebook/detr-resnet-50"
DETR_BACKBONE = "model.backbone.conv_encoder.model."


class DownloadError(BarreleyeError):
    """A weights file could not be downloaded, or failed checksum verification."""


class Download(NamedTuple):
    """A downloadable weights file.

    Attributes:
        source: The URL of the file's directory, or a Hugging Face repository id.
        file_name: The file's name in `source`.
        checksums: The SHA-256 of each known export of these weights, starting with `source`'s.
        license: The license and the author, which are logged before a download.
        revision: The commit of the Hugging Face repository, or None if `source` is a URL.
    """

    source: str
    file_name: str
    checksums: tuple[str, ...]
    license: str
    revision: str | None = None

    def fetch(self) -> Path:
        """Return the path of the verified file, downloading it first if it is not cached."""
        return self._fetch_from_hub() if self.revision else self._fetch_from_url()

    def _has_valid_checksum(self, path: Path) -> bool:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() in self.checksums

    def _fetch_from_url(self) -> Path:
        url, path = self.source + self.file_name, get_cache_directory() / self.file_name
        if path.is_file() and self._has_valid_checksum(path):
            return path
        import pooch  # slow to import

        log.info("Downloading %s (%s) into %s", self.file_name, self.license, path.parent)
        try:
            with replace_atomically(path) as temp_path:
                pooch.HTTPDownloader(progressbar=True, timeout=(5, 30))(url, str(temp_path), None)
                if not self._has_valid_checksum(temp_path):
                    raise DownloadError("was downloaded with the wrong checksum and deleted")
            return path
        except OSError:
            reason = "could not be downloaded"
            if path.exists():
                reason = f"is cached with the wrong checksum, and {reason}"
        except DownloadError as error:
            reason = str(error)
        raise DownloadError(f"{self.file_name} {reason}. Download it from {url} to {path.parent}")

    def _fetch_from_hub(self) -> Path:
        """Download into the Hugging Face cache, which is shared with other programs."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        name = self.source
        if not try_to_load_from_cache(name, self.file_name, revision=self.revision):
            log.info("Downloading %s (%s) from Hugging Face", name, self.license)
        try:
            path = Path(hf_hub_download(name, self.file_name, revision=self.revision))
        except Exception as error:  # huggingface_hub's errors have no common base class.
            raise DownloadError(
                f"{name} could not be downloaded: {summarize_error(error)}"
            ) from None
        if self._has_valid_checksum(path):
            return path
        for file in (path.resolve(), path):  # A cache entry is a symlink to a blob; delete both.
            file.unlink(missing_ok=True)
        raise DownloadError(f"{name} was downloaded with the wrong checksum and deleted; try again")


def _make_yolox_download(size: str, *checksums: str) -> Download:
    return Download(YOLOX_RELEASE_URL, f"yolox_{size}.onnx", checksums, "Apache-2.0, Megvii")


YOLOX_NANO = _make_yolox_download(
    "nano",
    "c789161ed43c8269fcd4e67c67eeeb4e80c622da2eb296a20bc6007bd18a0b7d",
    "fd7193b8405bf4a5c63dea8f032ce31c69853019445d3ab0a8247f9ec9db8f38",  # a third-party export
)
YOLOX_TINY = _make_yolox_download(
    "tiny", "427cc366d34e27ff7a03e2899b5e3671425c262ea2291f88bb942bc1cc70b0f7"
)
YOLOX_S = _make_yolox_download(
    "s", "c5c2d13e59ae883e6af3b45daea64af4833a4951c92d116ec270d9ddbe998063"
)
DETR_RESNET_50 = Download(
    DETR,
    "model.safetensors",
    ("830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",),
    "Apache-2.0, Meta",
    revision="1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
)


def get_cache_directory() -> Path:
    """Return $BARRELEYE_CACHE if it is set, otherwise the user's cache directory."""
    directory = os.environ.get("BARRELEYE_CACHE") or platformdirs.user_cache_dir("barreleye")
    return Path(directory).expanduser().absolute()


def get_assembled_model_path(name: str, suffix: str, *bundled_files: Path) -> Path:
    """Return the cache path of a model assembled from `bundled_files` and downloaded weights.

    The file name is `{name}-{hash}{suffix}`. The hash covers the contents of `bundled_files`, so
    that a new release never loads a stale file.
    """
    content = b"".join(file.read_bytes() for file in bundled_files)
    version = hashlib.sha256(content).hexdigest()[:12]
    return get_cache_directory() / f"{name}-{version}{suffix}"


def get_yolox_url(name: str, suffix: str = "onnx") -> str:
    """Return the URL of Megvii's release of the YOLOX model `name`, such as "yolox-nano"."""
    return f"{YOLOX_RELEASE_URL}{name.replace('-', '_')}.{suffix}"


def fetch_detr_weights() -> Path:
    """Return the path of DETR's ResNet-50 weights, downloading them if they are not cached."""
    return DETR_RESNET_50.fetch()
