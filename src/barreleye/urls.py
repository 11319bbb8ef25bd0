"""URLs that never print their secrets.

A password or token can be in the user info, the path or the query, so only the scheme, host and
port are shown. The rest becomes `***`. A source's name adds a tag, which keeps the channels of one
recorder distinct: an HMAC of the URL without its user info and credential parameters. The tag
therefore survives a password change, and cannot confirm a guessed secret without the key.
"""

import hmac
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

REDACTED = "***"
# The values of these parameters are excluded from the tag. Secrecy does not depend on this list.
CREDENTIAL_KEY = re.compile(
    r"(?:login|x-)?(?:user(?:name)?|use|usr|account|admin|root|pass(?:word|wd|phrase)?|pas|pwd?"
    r"|psw|secret|auth|sig(?:nature)?|(?:access_?|auth_?)?token|(?:api_?)?key)",
    re.IGNORECASE,
)
# Xiongmai cameras separate their parameters with underscores.
UNDERSCORE_DELIMITER = r"_(?=(?:user|password|channel|stream)=)"
_CREDENTIAL_PARAMETER = re.compile(
    rf"((?:^|[/&;]|{UNDERSCORE_DELIMITER}){CREDENTIAL_KEY.pattern}=)"
    rf"(?:(?!{UNDERSCORE_DELIMITER})[^&;])*",
    re.IGNORECASE,
)
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,31}://"
_ADDRESS = re.compile(r"(\[[\w:.%]+\]|[\w.-]+)(?::(\d{1,5}))?(?=[/?#]|\Z)", re.ASCII)
_IP_ADDRESS = re.compile(r"\d{1,3}(\.\d{1,3}){3}|\[.*\]|localhost")
_DOMAIN_NAME = re.compile(r".*\w\.[a-z]{2,}")
_NAME = re.compile(
    rf"{_SCHEME}(?:{_ADDRESS.pattern}/)?\*\*\*-(?P<tag>[0-9a-f]{{8}})(?:~(?P<number>\d+))?"
)

_COLLAPSED_SCHEME = r"\b(?i:rtsps?|rtmps?|https?|mqtts?|srt):[/\\]"  # `Path` collapses `//`
_URL_IN_TEXT = re.compile(
    rf"(?P<scheme>{_SCHEME}|{_COLLAPSED_SCHEME})"
    # User info extends to the last `@` before the next URL, since a password may contain spaces.
    r"(?P<body>(?:[^\s/]*:(?:(?!://).)*@)?\S*)"
    # The rest of the clause, up to the next URL.
    rf"(?P<clause>(?:(?![:;] |\b{_SCHEME}|{_COLLAPSED_SCHEME}).)*)"
)
_PUNCTUATION = ".,:;'\")"


def is_url(text: object) -> bool:
    """Return whether `text` is a string that starts with `scheme://`."""
    return isinstance(text, str) and bool(re.match(_SCHEME, text))


def is_url_name(text: str) -> bool:
    """Return whether `text` is a tagged name, such as `rtsp://192.0.2.7/***-1f0c9a4e`."""
    return bool(_NAME.fullmatch(text))


class UrlParts(NamedTuple):
    """What follows `://`. `address` is the host and port, and `tail` the path and query.

    `is_certain` is false if another split is as likely. `address` may then be part of a password.
    """

    user_info: str
    address: str
    tail: str
    is_certain: bool


class Url(str):
    """A URL whose string value is its redacted name. Only `reveal` returns the secrets.

    text    the URL, in which a password needs no escaping; or a tagged name, which stays unchanged
    key     the HMAC key of the tag; without one the name has no tag
    number  above 1, distinguishes URLs that differ only in their credentials

    >>> url = Url("rtsp://me:p@ss@192.0.2.7/cam/realmonitor?channel=2")
    >>> url, url.password
    ('rtsp://192.0.2.7/***', 'p@ss')
    """

    scheme: str
    host: str
    port: int | None
    parts: UrlParts
    key: bytes | None
    number: int
    _text: str

    def __new__(cls, text: str, key: bytes | None = None, number: int = 1) -> Self:
        text = text._text if isinstance(text, Url) else text.strip()
        scheme, _, rest = text.partition("://") if is_url(text) else ("", "", text)
        scheme, parts = scheme.lower(), _split_url(rest)
        if match := _NAME.fullmatch(text):
            name, number = text, int(match["number"] or 1)
        else:
            name = _format_name(scheme, parts, key, number)
        url = super().__new__(cls, name)
        address = _ADDRESS.match(parts.address)
        url.host = address[1].strip("[]") if address else ""
        url.port = int(address[2]) if address and address[2] else None
        url.scheme, url.parts, url.key, url.number, url._text = scheme, parts, key, number, text
        return url

    def __reduce__(self) -> tuple[type, tuple[str, bytes | None, int]]:
        return Url, (self._text, self.key, self.number)

    @property
    def user(self) -> str | None:
        return unquote(self.parts.user_info.partition(":")[0]) or None

    @property
    def password(self) -> str | None:
        return unquote(self.parts.user_info.partition(":")[2]) or None

    @property
    def has_credentials(self) -> bool:
        """Whether it has user info or a credential parameter. A token in the path is not found."""
        return bool(self.parts.user_info) or _mask_credentials(self.parts.tail) != self.parts.tail

    @property
    def is_name(self) -> bool:
        """Whether it was parsed from a tagged name, and so cannot be opened."""
        return is_url_name(self._text)

    @property
    def suffix(self) -> str:
        """The path's extension in lower case, such as `.mp4`."""
        return Path(self.parts.tail.partition("?")[0]).suffix.lower()

    def reveal(self, user_info: bool = True) -> str:
        """Return the full, percent-encoded URL. Use it only to connect."""
        login = ""
        if user_info and self.parts.user_info:
            login = quote(self.parts.user_info, safe="%:") + "@"
        # A camera's URL has no fragment, and an HTTP client would truncate a password at `#`.
        safe = "%/?&=;:@,+$!*'()[]" + ("" if self.scheme.startswith("http") else "#")
        return f"{self.scheme}://{login}{self.parts.address}{quote(self.parts.tail, safe=safe)}"

    def score_match(self, pattern: str) -> int:
        """Score how closely a rig's `source` entry, `pattern`, describes this URL.

        3 is the same URL or its name, 2 the same except for credentials, 1 a matching glob or
        suffix, and 0 no match.
        """
        if is_url(pattern):
            other = pattern if isinstance(pattern, Url) else Url(pattern)
            if other._text == self._text or other.reveal() == self.reveal():
                return 3
            keys = {self.key, other.key} - {None} or {b""}
            if any(self._get_tag(key or b"") == other._get_tag(key or b"") for key in keys):
                if other.is_name and other.number == self.number:
                    return 3
                if other.number == 1:
                    return 2
            if other.is_name:
                return 0
            pattern = other._text
        glob = re.sub(r"(?<=://).*@", "", pattern).lower()
        target = f"{self.scheme}://{self.parts.address}{self.parts.tail}".lower()
        return int(fnmatchcase(target, glob) or fnmatchcase(target, f"*/{glob}"))

    def _get_tag(self, key: bytes) -> str:
        name = _NAME.fullmatch(self._text)
        return name["tag"] if name else _compute_url_tag(self.scheme, self.parts, key)


def compute_tag(text: str, key: bytes) -> str:
    """Return the first 8 hex digits of the HMAC-SHA256 of `text`."""
    return hmac.digest(key, text.encode(errors="backslashreplace"), "sha256").hex()[:8]


def _compute_url_tag(scheme: str, parts: UrlParts, key: bytes) -> str:
    return compute_tag(f"{scheme}://{parts.address}{_mask_credentials(parts.tail)}", key)


def _mask_credentials(tail: str) -> str:
    """Replace the value of each credential parameter. In the path, a value also ends at `/`."""
    path, separator, query = tail.partition("?")
    *segments, query = (
        _CREDENTIAL_PARAMETER.sub(rf"\1{REDACTED}", part) for part in (*path.split("/"), query)
    )
    return "/".join(segments) + separator + query


def _format_name(scheme: str, parts: UrlParts, key: bytes | None, number: int) -> str:
    if key is None and parts.is_certain and parts.tail in ("", "/"):
        return f"{scheme}://{parts.address}{parts.tail}"
    name = f"{scheme}://{parts.address}/{REDACTED}" if parts.is_certain else f"{scheme}://***"
    if key is not None:
        name += f"-{_compute_url_tag(scheme, parts, key)}"
    return name if number == 1 else f"{name}~{number}"


def _split_url(rest: str) -> UrlParts:
    """Split what follows `://` at the most likely host.

    An unescaped `@` can end the user info, or be part of a password before or after the host. An
    IP address is a likelier host than a domain name, and that is likelier than a single word.
    """
    candidates: list[tuple[int, int, re.Match[str]]] = []
    for start in (0, *(separator.end() for separator in re.finditer("@", rest))):
        if not (address := _ADDRESS.match(rest, start)):
            continue
        is_ip_address = bool(_IP_ADDRESS.fullmatch(address[1]))
        likelihood = 2 if is_ip_address else int(bool(_DOMAIN_NAME.fullmatch(address[1])))
        preceding_text = rest[candidates[0][2].end() : start] if candidates else ""
        parameters = re.findall(r"([\w-]+)=", preceding_text)
        if any(CREDENTIAL_KEY.fullmatch(name.rpartition("_")[2]) for name in parameters):
            likelihood = 1 if is_ip_address else -1
        candidates.append((likelihood, -start if parameters else start, address))
    if not candidates:
        return UrlParts("", "", rest, False)
    *others, (likelihood, _, address) = sorted(candidates, key=lambda candidate: candidate[:2])
    tail = rest[address.end() :]
    is_certain = all(other[0] < likelihood for other in others)
    # A mistyped host may follow a later `@`. Everything before that is then a password.
    is_certain &= likelihood == 2 or "@" not in tail.partition("=")[0]
    return UrlParts(rest[: max(0, address.start() - 1)], address[0], tail, is_certain)


def redact_urls(text: str, *, keep_links: bool = False) -> str:
    """Redact every URL in `text`. Tagged names stay unchanged.

    With `keep_links`, so do HTTP URLs without user info or parameters, such as a model's.

    >>> redacted("rtsp://me:one@192.0.2.7/live and rtsp://me:two@192.0.2.8/live")
    'rtsp://192.0.2.7/*** and rtsp://192.0.2.8/***'
    """
    if isinstance(text, Url):
        return text

    def redact_match(match: re.Match[str]) -> str:
        scheme, body, clause = match["scheme"].partition(":")[0], match["body"], match["clause"]
        is_link = match["scheme"] in ("http://", "https://") and not re.search("[@=]|://", body)
        if (keep_links and is_link) or is_url_name(f"{scheme}://{body.rstrip(_PUNCTUATION)}"):
            return match[0]
        if "=" in body and body[-1] not in ":;":  # a parameter's value may continue after a space
            body, clause = body + clause, ""
        stripped_body = body.rstrip(_PUNCTUATION)
        return Url(f"{scheme}://{stripped_body}") + body.removeprefix(stripped_body) + clause

    return _URL_IN_TEXT.sub(redact_match, text)
