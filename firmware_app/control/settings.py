"""The `loss` section, the crop's keys in the `output` section, and a preset."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from firmware_app.config.section import CommaSeparated, NormalizedKey, Section

_CROPPED_SIDE_PX = 720
_UNCROPPED_SIDE_PX = 1080
_MAX_SIDE_PX = 4096


class Preset(Section):
    """A pose in the gimbal's degrees, and a zoom factor."""

    pan_deg: float = 0
    tilt_deg: float = 0
    zoom: float | None = Field(default=None, ge=1, le=100)  # None leaves it unchanged

    @classmethod
    def from_pose(cls, pan_deg: float, tilt_deg: float, zoom: float | None = None) -> "Preset":
        return cls(pan_deg=pan_deg, tilt_deg=tilt_deg, zoom=zoom and min(max(zoom, 1), 100))


class LossSettings(Section):
    """The phases of loss recovery, and the idle pose."""

    coast_s: float = Field(default=0.4, ge=0, le=3)
    hold_s: float = Field(default=4.0, ge=0)
    search_s: float = Field(default=20.0, ge=0)
    pause_s: float = Field(default=1.5, ge=0.2)
    searches: int = Field(default=3, ge=0, le=30)
    go_home: bool = True
    home_deg: Annotated[tuple[float, float], CommaSeparated] = (0.0, 0.0)
    preset: NormalizedKey | None = None
    watch_exit_s: float = Field(default=300.0, ge=0)


def _parse_size(size: Any) -> Any:
    """Split a string such as 1280x720 into its width and height."""
    if isinstance(size, str) and len(size := re.split("[x\u00d7,]", size.lower())) != 2:
        raise ValueError("Give a width and a height, as in 1280x720")
    return size


def _check_encodable(size: tuple[int, int]) -> tuple[int, int]:
    if any(side % 2 or not 16 <= side <= _MAX_SIDE_PX for side in size):
        raise ValueError(f"Give an even width and height, from 16 to {_MAX_SIDE_PX}")
    return size


Size = Annotated[tuple[int, int], BeforeValidator(_parse_size), AfterValidator(_check_encodable)]


class CropSettings(Section):
    """The output's size, and the limits of the crop."""

    size: Size | None = None
    max_enlargement: float = Field(default=2, ge=1, le=16)
    margin: float = Field(default=0, ge=0, le=0.3)

    def compute_size(
        self, image_size_px: tuple[int, int], is_cropped: bool = True
    ) -> tuple[int, int]:
        """`size`, or else the image's, made even and with its shorter side capped."""
        max_side_px = _CROPPED_SIDE_PX if is_cropped else _UNCROPPED_SIDE_PX
        scale = min(max_side_px / min(image_size_px), 1)
        width, height = (max(round(scale * side) // 2 * 2, 2) for side in image_size_px)
        return self.size or (width, height)
