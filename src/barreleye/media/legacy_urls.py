"""Recognition of the URL names in files and databases that version 0.5.0 wrote.

That version showed the path segments and parameters on an allowlist, and replaced the others with
`***`. If it hid any but credentials, it appended `~TAG`: an HMAC of the hidden parts, keyed by
`url-names.key` in the cache. This module enumerates the names that any allowlist could have given.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

from barreleye.media.url_keys import get_key_cache_directory, read_key
from barreleye.urls import CREDENTIAL_KEY, REDACTED, UNDERSCORE_DELIMITER, Url, compute_tag

_DELIMITER = re.compile(rf"([/?&;#]|{UNDERSCORE_DELIMITER})")
_TAG = re.compile(r"\b[0-9a-f]{8}\b(?=\W*\d*\W*$)")
_UNKNOWN_TAG = "00000000"
_MAX_NAMES = 30_000  # enough for 8 parameters that are not credentials; each triples the count
_MAX_PARTS = 100


def read_legacy_key() -> bytes | None:
    """Return the key of version 0.5.0, or None if the cache no longer has it."""
    return read_key(get_key_cache_directory(), "url-names.key")


def is_tagged_legacy_name(text: str) -> bool:
    """Return whether `text` looks like `rtsp://192.0.2.7/***~1f0c9a4e`."""
    return REDACTED in text and bool(re.search(r"~[0-9a-f]{8}(~\d+)?\Z", text))


def list_legacy_names(url: Url) -> frozenset[str]:
    """Return every name that 0.5.0 could have given `url`. Without its key, tags are zeros."""
    user_info, address, tail, is_certain = url.parts
    number_suffix = f"~{url.number}" if url.number > 1 else ""
    full_text = None if is_certain else f"{user_info}{'@' if user_info else ''}{address}{tail}"
    prefix = f"{url.scheme}://{address if is_certain else ''}"
    return _list_names(prefix, tail, full_text, number_suffix, read_legacy_key())


@lru_cache(64)
def _list_names(
    prefix: str, tail: str, full_text: str | None, number_suffix: str, key: bytes | None
) -> frozenset[str]:
    """`full_text` is given if the host was uncertain, in which case all of it was hidden."""
    _, *tokens = _DELIMITER.split(tail)
    parts = list(enumerate(zip(tokens[::2], tokens[1::2], strict=True)))[:_MAX_PARTS]
    variants = [(REDACTED, full_text)] if full_text else _iter_variants(parts, "", "", False)
    names = set()
    for visible, hidden in islice(variants, _MAX_NAMES):
        tag = f"~{compute_tag(hidden, key) if key else _UNKNOWN_TAG}" if hidden else ""
        names.add(f"{prefix}{visible}{tag}{number_suffix}")
    return frozenset(names)


def _iter_variants(
    parts: Sequence[tuple[int, tuple[str, str]]], visible: str, hidden: str, follows_secret: bool
) -> Iterator[tuple[str, str]]:
    """Yield the visible text and the hashed text for each way to show or hide `parts`."""
    if not parts:
        yield visible, hidden
        return
    (index, (delimiter, part)), *rest = parts
    name, equals, value = part.partition("=")
    without_value = f"{visible}{delimiter}{name}={REDACTED}"
    if equals and CREDENTIAL_KEY.fullmatch(name):
        yield from _iter_variants(rest, without_value, hidden, True)
        return
    extended_hidden = f"{hidden}{index}{delimiter}{part}"
    without_part = visible if visible.endswith(REDACTED) else visible + delimiter + REDACTED
    yield from _iter_variants(rest, without_part, extended_hidden, True)
    if value or not follows_secret:  # only a parameter ended a run of hidden parts
        yield from _iter_variants(rest, visible + delimiter + part, hidden, False)
    if equals:
        yield from _iter_variants(rest, without_value, extended_hidden, True)


def match_legacy_labels(
    labels: Iterable[str], urls: Iterable[Url], format_label: Callable[[str], str] = str
) -> dict[str, Url]:
    """Map the stored `labels` to the `urls` that they belong to, omitting ambiguous ones.

    `format_label` derives a label from a 0.5.0 name. Without the key of 0.5.0, a tagged label is
    matched by its visible part, if that leaves one URL for it and one label for that URL.
    """
    labels = set(labels)
    candidates = {url: set(map(format_label, list_legacy_names(url))) for url in urls}
    pairs = [(label, url) for url in candidates for label in labels & candidates[url]]
    if read_legacy_key() is None:
        matched = {item for pair in pairs for item in pair}
        pairs += [
            (label, url)
            for label in labels - matched
            for url in candidates.keys() - matched
            if _TAG.sub(_UNKNOWN_TAG, label) in candidates[url]
        ]
    counts = Counter(item for pair in pairs for item in pair)
    return {label: url for label, url in pairs if counts[label] == counts[url] == 1}
