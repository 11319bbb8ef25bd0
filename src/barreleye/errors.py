"""The exception for invalid input, and helpers that format its messages."""

import errno
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from barreleye.urls import redact_urls

if TYPE_CHECKING:
    from pydantic import ValidationError

_MODULES_BY_EXTRA = {
    "train": ("torch", "accelerate", "tensorboard", "timm"),
    "hub": ("torch", "transformers"),
    "openvino": ("openvino",),
    "cluster": ("distributed",),
    "serve": ("fastapi", "httpx", "uvicorn", "paho", "prometheus_client"),
}
# Messages of OpenCV, ONNX Runtime, OpenVINO, torch, CUDA, C++, threading and the dynamic loader.
_OUT_OF_MEMORY = re.compile(
    r"out of (host )?memory|insufficient memory|not enough memory|(failed to|can ?not|can't) "
    r"allocate|bad[_ ]alloc|ALLOC_FAILED|can't start new thread|pthread_create failed"
    r"|failed to map segment|^Resource temporarily unavailable$",
    re.IGNORECASE,
)


class BarreleyeError(Exception):
    """Invalid input. The message names the file or option, the error and any fix."""

    def __init__(self, message: str = "") -> None:
        # Any message can quote a stream's URL, if one was passed in place of a file path.
        super().__init__(redact_urls(str(message), keep_links=True))


def require_extra(extra: str, purpose: str) -> None:
    """Raise unless the optional dependencies `extra` are installed. `purpose` needs them."""
    if any(find_spec(module) is None for module in _MODULES_BY_EXTRA[extra]):
        raise BarreleyeError(
            f"{purpose} needs the [{extra}] extra: "
            f"run pip install '.[{extra}]' in barreleye's checkout"
        )


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless `value` is in `choices`. `option` is its name in the message."""
    choices = list(choices)
    if value not in choices:
        raise BarreleyeError(f"{option} {value} is unknown; choose from {', '.join(choices)}")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether `error`, or an error in its `__cause__` chain, reports exhausted memory."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return bool(_OUT_OF_MEMORY.search(str(error))) or is_out_of_memory(error.__cause__)


def redact_value(value: object) -> str:
    """Return a user's key or value as text, or `***` if it could be a URL or a secret."""
    return str(value) if re.fullmatch(r"[\w .,+*\[\]()<>-]{0,40}", str(value)) else "***"


def format_validation_error(error: ValidationError) -> str:
    """Format the first error in `error` as one line, without secrets."""
    details = error.errors(include_url=False)[0]
    keys, value = [redact_value(key) for key in details["loc"]], details["input"]
    if details["type"] == "extra_forbidden":
        # In a YAML flow mapping, a comma in a password turns the rest into a key without value.
        keys[-1] = "a key with no value" if value is None else keys[-1]
        return f"{'.'.join(keys)} is not a known key"
    key_path, message = ".".join(keys), details["msg"].removeprefix("Value error, ")
    if details["type"] == "model_type":  # pydantic's message names an internal class
        message = "expected a mapping of keys to values"
    if tag := details.get("ctx", {}).get("tag"):
        message = message.replace(tag, redact_value(tag))
    may_be_secret = re.search("pass|token|secret", key_path) or redact_value(value) != str(value)
    is_scalar = isinstance(value, str | int | float)
    if details["type"] != "value_error" and is_scalar and not may_be_secret:
        message += f" (got {str(value)!r})"
    return f"{key_path}: {message}" if key_path else message


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`'s message, redacted and cut to 200 characters."""
    lines = redact_urls(str(error), keep_links=True).strip().splitlines()
    return (lines or [type(error).__name__])[0][:200]


def format_list(items: Sequence[object], max_items: int = 5) -> str:
    """Join the first `max_items` of `items`, and count the rest.

    >>> format_list([1, 2, 3], max_items=2)
    '1, 2 and 1 more'
    """
    suffix = f" and {len(items) - max_items} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix
