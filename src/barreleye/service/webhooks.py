"""Delivery of events to webhooks."""

import hashlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

import httpx

from barreleye.analytics.events import Record
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.media.legacy_urls import list_legacy_names, read_legacy_key
from barreleye.media.tls import TlsOptions, describe_certificate_error
from barreleye.media.url_keys import load_key
from barreleye.service.event_log import EventLog
from barreleye.service.outbox import MAX_ATTEMPTS, DeliveryError, Outbox
from barreleye.urls import Url, compute_tag

_TIMEOUT = 10.0
_MAX_RETRY_AFTER = 3600.0

# httpx logs each request's URL, which may contain a token.
logging.getLogger("httpx").addFilter(lambda _: not isinstance(threading.current_thread(), Webhook))


def parse_webhook_url(text: str) -> Url:
    url = Url(text)
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
        raise BarreleyeError(f"{url}: a webhook's address is http(s)://HOST[:PORT]/PATH")
    return url


class Webhook(Outbox):
    """POSTs each event as JSON, through the environment's proxy if there is one.

    It follows no redirects. `number` is for its display name, and `cursor_key` for its backlog.
    """

    def __init__(
        self, event_log: EventLog, url: Url, number: int, cursor_key: str, tls: TlsOptions
    ) -> None:
        super().__init__(event_log, f"Webhook {number} ({url.host})", cursor_key)
        self._url = url
        try:
            self._client = httpx.Client(
                auth=(url.user, url.password or "") if url.user else None,
                headers={"User-Agent": "barreleye"},
                timeout=_TIMEOUT,
                verify=tls.create_ssl_context(),
            )
        except (ImportError, ValueError, httpx.InvalidURL) as error:
            raise BarreleyeError(
                f"Cannot use the proxy variables: {summarize_error(error)}"
            ) from None

    def run(self) -> None:
        with self._client:
            super().run()

    def send_event(self, event: Record) -> None:
        try:
            # Streaming leaves the response body, which has no size limit, unread.
            with self._client.stream(
                "POST", self._url.reveal(user_info=False), json=event
            ) as reply:
                status, retry_after = reply.status_code, reply.headers.get("Retry-After")
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            message = f"cannot be reached ({type(error).__name__}); trying again"
            raise DeliveryError(describe_certificate_error(error) or message) from None
        if 200 <= status < 300:
            return
        if status < 500 and status not in (408, 429):
            raise DeliveryError(f"answered {status}", attempts=1)
        delay = parse_retry_after(retry_after or "")
        # A receiver that names a delay intends to accept the event, so attempts are unlimited.
        raise DeliveryError(
            f"answered {status}", MAX_ATTEMPTS if delay is None else None, delay or 0
        )


def parse_retry_after(header: str) -> float | None:
    """Return the delay in a `Retry-After` header in seconds, up to an hour; None if invalid."""
    with suppress(ValueError, OverflowError):
        if header.strip().isdecimal():
            return min(float(header), _MAX_RETRY_AFTER)
        if date := parsedate_tz(header):
            return min(max(mktime_tz(date) - time.time(), 0), _MAX_RETRY_AFTER)
    return None


def create_webhooks(event_log: EventLog, urls: Sequence[Url], tls: TlsOptions) -> list[Webhook]:
    """Create a webhook for each URL. Its backlog belongs to the URL, not to its position."""
    database = event_log.database
    key, cursors = load_key(database.path.parent), database.read_states("sent/")
    urls = list({url.reveal(): Url(url, key) for url in urls}.values())
    name_counts, cursor_keys = Counter(urls), []
    for url in urls:
        # URLs that differ only in their credentials share a name, but need separate cursors.
        exact_key = f"webhook/{url}/{compute_tag(url.reveal(), key)}"
        is_shared = name_counts[url] > 1 or exact_key in cursors
        cursor_keys.append(exact_key if is_shared else f"webhook/{url}")
    if not any(name.startswith("webhook/") for name in cursors):
        legacy_cursors = _find_legacy_cursors(urls, cursors).items()
        database.save_states({f"sent/{cursor_keys[index]}": id for index, id in legacy_cursors})
    return [
        Webhook(event_log, url, index + 1, cursor_keys[index], tls)
        for index, url in enumerate(urls)
    ]


def _find_legacy_cursors(urls: Sequence[Url], cursors: Record) -> dict[int, int]:
    """Map indices of `urls` to the last event id that version 0.5.0 sent there.

    That version keyed `cursors` by `HASH/NUMBER`: a hash of the URL's name, and its position.
    """
    entries: list[tuple[str, str, int]] = [
        (*name.partition("/")[::2], id) for name, id in cursors.items() if name.count("/") == 1
    ]
    unmatched, matches = set(entries), {}
    for index, url in enumerate(urls):
        hashes = {hashlib.sha256(name.encode()).hexdigest()[:12] for name in list_legacy_names(url)}
        candidates = [entry for entry in entries if entry[0] in hashes]
        same_position = [entry for entry in candidates if entry[1] == str(index + 1)]
        if candidates:
            matches[index] = max(id for _, _, id in same_position or candidates)
            unmatched -= set(candidates)
    # Without that version's key a tagged name is unknown, so only an unchanged list is matched.
    by_position = {int(number) - 1: id for _, number, id in unmatched}
    missing = set(range(len(urls))) - matches.keys()
    if (
        read_legacy_key() is None
        and len(unmatched) == len(missing)
        and by_position.keys() == missing
    ):
        matches |= by_position
    return matches
