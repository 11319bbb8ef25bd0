"""Downloads for HLS over HTTPS.

FFmpeg's HLS demuxer applies TLS options only to the first playlist. Its other requests would ignore
`--ca-file`, `--insecure` and, on most Linux systems, the system's certificate authorities.
"""

import base64
import errno
import io
from collections.abc import Mapping
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit
from urllib.request import HTTPCookieProcessor, HTTPSHandler, Request, build_opener

import av

from barreleye.media.tls import TlsOptions
from barreleye.urls import Url

_MAX_SEGMENT_BYTES = 2**28


class HlsDownloader:
    """An `io_open` callback for `av.open`, which downloads each playlist and segment of `url`.

    It sends the URL's user info as basic authentication, to that host only.
    `timeout` is in seconds.
    """

    def __init__(self, url: Url, tls: TlsOptions, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        https_handler = HTTPSHandler(context=tls.create_ssl_context())
        self._opener = build_opener(https_handler, HTTPCookieProcessor())
        # FFmpeg resolves relative URLs against a playlist's URL from before any redirect.
        self._redirected_bases: dict[str, str] = {}

    def __call__(self, location: str, _flags: int, options: Mapping[str, str]) -> io.BytesIO:
        try:
            with self._opener.open(
                self._build_request(location, options), None, self._timeout
            ) as reply:
                data = reply.read(_MAX_SEGMENT_BYTES)
                if data.startswith(b"#EXTM3U"):
                    self._redirected_bases[urljoin(location, ".")] = urljoin(reply.url, ".")
                return io.BytesIO(data)
        except HTTPError as error:
            error.close()
            is_refused = error.code in (401, 403)
            error_type = av.HTTPUnauthorizedError if is_refused else av.HTTPOtherClientError
            raise error_type(0, f"the server answered {error.code}") from None
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(getattr(error, "reason", error), "strerror", None)
            raise av.error.OSError(errno.EIO, reason or "a download failed") from None

    def _build_request(self, location: str, options: Mapping[str, str]) -> Request:
        if not location.startswith(("http://", "https://")):
            raise OSError(0, "encrypted HLS, and segments outside HTTP, are not supported")
        for base, new_base in self._redirected_bases.items():
            if location.startswith(base) and not location.startswith(new_base):
                location = new_base + location.removeprefix(base)
                break
        request, url = Request(location), self._url
        if "end_offset" in options:
            last_byte = int(options["end_offset"]) - 1
            request.add_header("Range", f"bytes={options.get('offset', 0)}-{last_byte}")
        if url.user and urlsplit(location)[:2] == (url.scheme, url.parts.address):
            credentials = base64.b64encode(f"{url.user}:{url.password or ''}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {credentials}")
        return request
