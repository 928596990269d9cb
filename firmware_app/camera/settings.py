"""The `camera` settings section, and parsing and redaction of source addresses."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from firmware_app.config.section import CaseInsensitive, Section
from firmware_app.files import escape_non_utf8

MAX_FRAME_PIXELS = 8192 * 4320
SourceKind = Literal["device", "url", "rpicam", "jetson", "pipeline", "file"]
REDACTED = "..."
_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.-]*)(:\d{0,5})?")
_ADDRESS_LIKE = re.compile(r"[:@=?]|^\w+//|^(\d+\.){3}\d+/")


def classify_source(source: str) -> SourceKind:
    if " ! " in source:
        return "pipeline"
    if re.match(r"\w+://", source):
        return "url"
    if re.fullmatch(r"(rpicam|jetson)(:\d+)?", source.lower()):
        return "rpicam" if source.lower().startswith("rpicam") else "jetson"
    return "device" if source.isdecimal() or source.startswith("/dev/") else "file"


def _is_mistyped(source: str, path: Path) -> bool:
    """Whether `source` is no existing file, and resembles an address or a pipeline."""
    return bool(_ADDRESS_LIKE.search(source)) and not os.path.exists(path)


def extract_host(address: str) -> str:
    """Return host:port from the text after ://, or `REDACTED` if it may be part of a password."""
    authority, *remainder = re.split("[/?#]", address)
    host = authority.rpartition("@")[2]
    # A later @ may end a password with a / in it, or lie within a password in the path.
    return host if _HOST.fullmatch(host) and "@" not in "".join(remainder) else REDACTED


def escape_credentials(address: str) -> str:
    """Percent-encode #, / and ? in a URL's credentials, where that is unambiguous."""
    scheme, _, rest = address.partition("://")
    user, at, host = rest.rpartition("@")
    is_login = not _HOST.fullmatch(re.split("[/?]", user)[0].rpartition("@")[2])
    if at and is_login and ":" in user and _HOST.fullmatch(re.split("[/?]", host)[0]):
        user = user.replace("#", "%23").replace("/", "%2F").replace("?", "%3F")
    return f"{scheme}://{user}{at}{host}"


def redact_source(source: str) -> str:
    """Return `source` without secrets, which may be in a URL's user info, path or query."""
    match classify_source(source):
        case "pipeline":
            first = source.split()[0]
            return f"GStreamer pipeline from {REDACTED if _ADDRESS_LIKE.search(first) else first}"
        case "url":
            scheme, _, address = source.partition("://")
            return f"{scheme}://{extract_host(address)}"
        case "file" if _is_mistyped(source, Path(source)):
            return REDACTED
    return escape_non_utf8(source)


class CameraSettings(Section):
    """The frame source, and its field of view, format, orientation, focus and exposure."""

    source: str = Field(default="/dev/video0", min_length=1)
    hfov_deg: float = Field(default=62, ge=1, le=170)
    width: Annotated[int, Field(ge=64, le=8192)] = 640
    height: Annotated[int, Field(ge=48, le=4320)] | None = None
    fps: float = Field(default=30, ge=1, le=240)
    rotate: int = 0
    mirror: bool = False
    flip: bool = False
    focus: Annotated[Literal["auto", "far"], CaseInsensitive] | None = None
    exposure: Annotated[Literal["short", "long"], CaseInsensitive] = "short"
    tls_verify: bool = True

    @field_validator("source")
    @classmethod
    def _resolve_file_path(cls, source: str, info: ValidationInfo) -> str:
        if classify_source(source) != "file":
            return source
        path = Path(info.context or "", os.path.expanduser(source))
        if _is_mistyped(source, path):  # a missing-file error would show the password
            raise ValueError(
                "there is no such file, and it is not an address or a pipeline either. An address "
                "begins with rtsp:// or http://, and a pipeline has a space on each side of a !"
            )
        return str(path) if info.context else source

    @field_validator("rotate")
    @classmethod
    def _validate_rotation(cls, degrees: int) -> int:
        if degrees % 90:
            raise ValueError("Use 0, 90, 180 or 270")
        return degrees % 360

    @property
    def allows_stream_copy(self) -> bool:
        """Whether the source may supply H.264 that needs no rotation or flip."""
        is_transformed = self.rotate or self.mirror or self.flip
        return classify_source(self.source) in ("url", "file") and not is_transformed

    @property
    def may_repeat_frames(self) -> bool:
        """Whether identical frames are normal: in a file, or from a pipeline's video decoder."""
        kind = classify_source(self.source)
        has_decoder = kind == "pipeline" and re.search(r"(?<!jpeg)dec", self.source)
        return kind == "file" or bool(has_decoder)

    @property
    def size_px(self) -> tuple[int, int]:
        return self.width, self.height or self.width * 3 // 4
