"""Every FLAGLINE_ environment variable: its name, its default and what it accepts."""

from __future__ import annotations

import dataclasses
import difflib
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from flagline.collectives.sizes import SIZE_FORMS, format_size, parse_size
from flagline.kernels.protocol.tier import Tier

_PREFIX = "FLAGLINE_"


def _default_cache_dir(environ: Mapping[str, str] = os.environ) -> Path:
    # The XDG specification says to ignore a relative path.
    base = Path(environ.get("XDG_CACHE_HOME", ""))
    if not base.is_absolute():
        base = Path(environ.get("HOME") or Path.home(), ".cache")
    return base / "flagline"


@dataclasses.dataclass(frozen=True)
class Knobs:
    """The settings of one communicator. Thresholds are in bytes."""

    ll128_ar_threshold: int = 2 << 20
    warpsync: bool = True
    warpsync_threshold: int = 32 << 20
    ll128_threshold: int = 32 << 20
    nccl_threshold: int | None = None  # None: never hand a call to NCCL for its size
    max_sms: int = 64
    tier: Tier | None = None  # None: chosen by size
    shots: int | None = None  # None: chosen by size
    debug: bool = False
    cache_dir: Path = dataclasses.field(default_factory=_default_cache_dir)
    host_id: str | None = None  # replaces the identity by which ranks are grouped into hosts

    def shared(self) -> dict[str, str]:
        """Variable name -> canonical text, for the knobs on which all ranks must agree."""
        return {
            name: kind.show(getattr(self, field))
            for name, (field, kind) in _VARIABLES.items()
            if field not in _PER_RANK
        }


class _Kind(NamedTuple):
    allowed: str
    parse: Callable[[str], Any]  # raises ValueError or KeyError
    show: Callable[[Any], str] = str


def _choice(values: Mapping[str, object]) -> _Kind:
    """One of several words, in any case. A value's first word is its canonical one."""
    return _Kind(
        "one of " + ", ".join(values),
        lambda text: values[text.lower()],
        lambda value: next(word for word in values if values[word] == value),
    )


def _parse_count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


_SIZE = _Kind(SIZE_FORMS, parse_size, format_size)
_SIZE_OR_OFF = _Kind(
    f"off or {SIZE_FORMS}",
    lambda text: None if text.lower() == "off" else parse_size(text),
    lambda value: "off" if value is None else format_size(value),
)
_SWITCH = _choice(
    dict.fromkeys(("0", "false", "off", "no"), False)
    | dict.fromkeys(("1", "true", "on", "yes"), True)
)
_FOLDER = _Kind("a folder", lambda text: Path(os.path.expanduser(text)).absolute())

_VARIABLES = {
    "FLAGLINE_LL128_AR_THRESHOLD": ("ll128_ar_threshold", _SIZE),
    "FLAGLINE_LL128_AR_WARPSYNC": ("warpsync", _SWITCH),
    "FLAGLINE_LL128_AR_WARPSYNC_THRESHOLD": ("warpsync_threshold", _SIZE),
    "FLAGLINE_LL128_THRESHOLD": ("ll128_threshold", _SIZE),
    "FLAGLINE_NCCL_THRESHOLD": ("nccl_threshold", _SIZE_OR_OFF),
    "FLAGLINE_MAX_SMS": ("max_sms", _Kind("a whole number, at least 1", _parse_count)),
    "FLAGLINE_TIER": ("tier", _choice({"auto": None} | {tier.value: tier for tier in Tier})),
    "FLAGLINE_SHOTS": ("shots", _choice({"auto": None, "1": 1, "2": 2})),
    "FLAGLINE_DEBUG": ("debug", _SWITCH),
    "FLAGLINE_CACHE_DIR": ("cache_dir", _FOLDER),
    "FLAGLINE_HOST_ID": ("host_id", _Kind("any text", str)),
}
_PER_RANK = {"debug", "cache_dir", "host_id"}


def read_knobs(environ: Mapping[str, str] = os.environ) -> Knobs:
    """The knobs that `environ` sets. An empty variable counts as unset."""
    values: dict[str, Any] = {}
    for name in sorted(name for name in environ if name.upper().startswith(_PREFIX)):
        text = environ[name].strip()
        if not text:
            continue
        if name not in _VARIABLES:
            message = f"{name} is not a Flagline variable and has no effect"
            warnings.warn(f"{message}; did you mean {_nearest(name)}?", stacklevel=2)
            continue
        field, kind = _VARIABLES[name]
        try:
            values[field] = kind.parse(text)
        except (KeyError, ValueError):
            raise ValueError(f"{name}={text!r} is not valid: it must be {kind.allowed}") from None
    if "cache_dir" not in values:
        values["cache_dir"] = _default_cache_dir(environ)
    return Knobs(**values)


def _nearest(name: str) -> str:
    suffixes = [known.removeprefix(_PREFIX) for known in _VARIABLES]
    typed = name.upper().removeprefix(_PREFIX)
    return _PREFIX + difflib.get_close_matches(typed, suffixes, n=1, cutoff=0)[0]
