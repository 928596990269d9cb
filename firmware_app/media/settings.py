"""The `output` and `record` settings sections."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from firmware_app.config.section import CaseInsensitive, Section
from firmware_app.control.settings import CropSettings

CAMERA_AUDIO = "camera"
AudioCodec = Literal["aac", "opus"]
_MAX_DESTINATIONS = 4


def _validate_destination(address: str) -> str:
    if re.search(r"[,;]\s*((rt[sm]ps?|srt)://|/dev/)", address, re.IGNORECASE):
        raise ValueError("Put several addresses in brackets, as in [rtsp://a/x, rtmp://b/y]")
    scheme, _, rest = address.partition("://")
    if scheme.lower() in ("rtsp", "rtsps", "rtmp", "rtmps", "srt") and re.match(
        r"[^/?\s]\S*$", rest
    ):
        return f"{scheme.lower()}://{rest}"
    if re.fullmatch(r"/dev/\S+", address):
        return address
    raise ValueError(
        "Give an address with no spaces that begins with rtsp://, rtmp://, rtmps:// or srt://, "
        "or a v4l2loopback device such as /dev/video50"
    )


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value  # an address may have commas in it


def _parse_audio_source(name: str) -> str | None:
    if name.lower() in ("on", "true", "yes"):
        raise ValueError("Name the audio source: camera, or an ALSA device such as hw:1")
    is_off = name.lower() in ("off", "false", "no", "none", "")
    return None if is_off else CAMERA_AUDIO if name.lower() == CAMERA_AUDIO else name


class OutputSettings(CropSettings):
    """The live output's crop, destinations, bitrate and audio."""

    publish: Annotated[
        tuple[Annotated[str, AfterValidator(_validate_destination)], ...],
        BeforeValidator(_wrap_string),
    ] = Field(default=(), max_length=_MAX_DESTINATIONS, repr=False)
    bitrate_kbps: int | None = Field(default=None, ge=100, le=100_000)
    audio: Annotated[str, AfterValidator(_parse_audio_source)] | None = None
    audio_delay_s: float = Field(default=0, ge=-1, le=1)
    audio_codec: Annotated[AudioCodec, CaseInsensitive] = "aac"

    @model_validator(mode="after")
    def _require_aac_for_rtmp(self) -> "OutputSettings":
        if self.audio_codec != "aac" and any(each.startswith("rtmp") for each in self.publish):
            raise ValueError("RTMP does not support Opus. Omit audio_codec")
        return self

    @property
    def active_audio_codec(self) -> AudioCodec | None:
        return self.audio_codec if self.audio else None


class RecordSettings(Section):
    """What to record, the segment length and the disk quota."""

    video: Annotated[Literal["off", "following", "always"], CaseInsensitive] = "off"
    run_log: bool = False
    segment_s: float = Field(default=60, ge=1, le=3600)
    quota_mb: float = Field(default=2000, ge=1)
