"""Cameras read through a subprocess: `rpicam-vid`, and GStreamer for Jetson and pipelines."""

import contextlib
import json
import logging
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from firmware_app.camera import gstreamer
from firmware_app.camera.files import check_size
from firmware_app.camera.raw_image import ColorMatrix, RawImage, get_default_matrix
from firmware_app.camera.settings import REDACTED, CameraSettings
from firmware_app.errors import FollowcamError

log = logging.getLogger(__name__)
_START_TIMEOUT_S = 10.0
_READ_TIMEOUT_S = 2.0
_POLL_INTERVAL_S = 0.1
_SHORT_EXPOSURE_RANGE_NS = "34000 10000000"


def _find_rpicam() -> str:
    if not shutil.which("rpicam-vid"):
        raise FollowcamError("rpicam-vid is not installed. Run `sudo apt install rpicam-apps`.")
    return "rpicam-vid"


class _CaptureProcess:
    """A subprocess that writes I420 frames to its stdout."""

    def __init__(self, name: str, command: list[str], stdin_arguments: Sequence[str] = ()) -> None:
        """`stdin_arguments` may contain passwords, so they are sent on stdin as JSON."""
        self._name = name
        self._stdin_arguments = stdin_arguments
        self._timeout_s = _START_TIMEOUT_S
        self._stderr_tail = b""
        read_end, write_end = os.pipe()
        with contextlib.suppress(BrokenPipeError), open(write_end, "w") as stdin_writer:
            with open(read_end, "rb") as child_stdin:
                self._process: Any = subprocess.Popen(
                    command,
                    bufsize=0,
                    stdin=child_stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
            json.dump(stdin_arguments, stdin_writer)
        self._pipes = [self._process.stdout, self._process.stderr]

    def read(self, size_bytes: int) -> bytearray:
        data = bytearray(size_bytes)
        offset = 0
        while offset < size_bytes:
            ready = self._wait_for_output()
            if self._process.stderr in ready:
                chunk = os.read(self._process.stderr.fileno(), 4096)
                self._stderr_tail = (self._stderr_tail + chunk)[-4096:]
                self._pipes = self._pipes if chunk else self._pipes[:1]
            elif ready and (count := self._process.stdout.readinto(memoryview(data)[offset:])):
                offset += count
            else:
                raise FollowcamError(
                    f"{self._name} stopped sending frames{self._format_error()}. "
                    "Check the camera and camera.source."
                )
        return data

    def _wait_for_output(self) -> list[Any]:
        """Return the readable pipes. The timeout counts polls, so a system stall costs one."""
        for _ in range(round(self._timeout_s / _POLL_INTERVAL_S)):
            if ready := select.select(self._pipes, [], [], _POLL_INTERVAL_S)[0]:
                break
        return ready

    def _format_error(self) -> str:
        """Return the first error on stderr, with quoted and URL-like text redacted."""
        lines = re.findall(
            r"(?im)^.*(?:error|erroneous).*$", self._stderr_tail.decode(errors="replace")
        )
        if not lines:
            return ""
        # Only the names of elements and properties are safe to quote.
        text = " ".join(["!", *self._stdin_arguments])
        names = "|".join(re.findall(r"(?<=! )\w+(?= )|(?<= )[\w-]+(?==)", text))
        line = re.sub(rf'(?<!\S)"(?!(?:{names})").*', REDACTED, lines[0])
        return f" ({re.sub(r'[^ ]*(://|@|=)[^ ]*', REDACTED, line).strip()})"

    def read_line(self) -> str:
        data = bytearray()
        while not data.endswith(b"\n") and len(data) < 256:
            data += self.read(1)
        return data.decode(errors="replace")

    def read_image(
        self, width: int, height: int, matrix: ColorMatrix, is_full_range: bool
    ) -> RawImage:
        planes = np.frombuffer(self.read(width * height * 3 // 2), np.uint8).reshape(-1, width)
        self._timeout_s = _READ_TIMEOUT_S
        return RawImage.from_i420(planes, matrix, is_full_range)

    def close(self) -> None:
        # SIGINT before SIGKILL: a Jetson camera that is not released stays unusable.
        self._process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=1)
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        self._process.stderr.close()


class SensorMode(NamedTuple):
    """A sensor's readout size in pixels, and its maximum frame rate."""

    width: int
    height: int
    max_fps: float


# By default Argus selects 1920x1080, which on these sensors is a crop.
_JETSON_MODES = {"imx219": SensorMode(1640, 1232, 30)}


def find_full_view_mode(listing: str, camera_index: int) -> SensorMode | None:
    """Return the smallest of the least cropped modes in the output of `list_rpicams`."""
    cameras = re.split(r"(?m)^\d+ : ", listing)[1:]
    pattern = r"(\d+)x(\d+) \[([\d.]+) fps[^]]*/(\d+)x(\d+) crop"
    modes = [
        (-int(crop_width) * int(crop_height), SensorMode(int(width), int(height), float(fps)))
        for text in cameras[camera_index : camera_index + 1]
        for width, height, fps, crop_width, crop_height in re.findall(pattern, text)
    ]
    return min(modes)[1] if modes else None


def _limit_fps(mode: SensorMode | None, settings: CameraSettings) -> float:
    """Clamp `settings.fps` to `mode`, since a higher rate would select a cropped mode."""
    if mode is None or settings.fps <= mode.max_fps:
        return settings.fps
    log.warning("camera.fps is limited to %d, the maximum without a sensor crop.", mode.max_fps)
    return int(mode.max_fps)


def list_rpicams() -> str:
    """Return the output of `rpicam-vid --list-cameras`, or an empty string on a timeout."""
    try:
        command = [_find_rpicam(), "--list-cameras"]
        result = subprocess.run(command, capture_output=True, timeout=5, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        return ""
    return (result.stdout + result.stderr).decode(errors="replace")


def _parse_sensor_index(settings: CameraSettings) -> int:
    return int(settings.source.partition(":")[2] or 0)


def read_rpicam_images(settings: CameraSettings) -> Generator[RawImage, None, None]:
    mode = find_full_view_mode(list_rpicams(), _parse_sensor_index(settings))
    width = -(-settings.width // 128) * 128  # at other widths the rows are padded
    # Any aspect ratio other than the sensor's would crop the image.
    sensor_width, sensor_height = mode[:2] if mode else (4, 3)
    height = (settings.height or width * sensor_height // sensor_width) // 2 * 2
    command = (
        f"rpicam-vid --camera {_parse_sensor_index(settings)} -t 0 -n --codec yuv420 --flush -o - "
        f"--width {width} --height {height} --framerate {_limit_fps(mode, settings):g} "
        f"--exposure {'sport' if settings.exposure == 'short' else 'normal'} --autofocus-mode "
        + ("continuous" if settings.focus == "auto" else "manual --lens-position default")
    ).split() + (["--mode", f"{mode[0]}:{mode[1]}"] if mode else [])
    with contextlib.closing(_CaptureProcess(_find_rpicam(), command)) as child:
        while True:
            yield child.read_image(width, height, "smpte170m", is_full_range=True)  # as in a JPEG


def build_jetson_pipeline(settings: CameraSettings, sysfs_root: Path = Path("/sys")) -> str:
    names = (each.read_text() for each in sorted(sysfs_root.glob("class/video4linux/video*/name")))
    sensors = re.findall(r"vi-output, (\w+)", " ".join(names))[_parse_sensor_index(settings) :]
    mode = _JETSON_MODES.get(sensors[0]) if sensors else None
    sensor_width, sensor_height = mode[:2] if mode else (16, 9)
    height = settings.height or settings.width * sensor_height // sensor_width // 2 * 2
    size = f"width={sensor_width},height={sensor_height}," * bool(mode)
    exposure = f"'exposuretimerange={_SHORT_EXPOSURE_RANGE_NS}' " * (settings.exposure == "short")
    return (
        f"nvarguscamerasrc sensor-id={_parse_sensor_index(settings)} {exposure}! "
        f"video/x-raw(memory:NVMM),{size}framerate={round(_limit_fps(mode, settings))}/1 ! "
        f"nvvidconv ! video/x-raw,width={settings.width},height={height},format=I420"
    )


def read_gstreamer_images(pipeline: str) -> Generator[RawImage, None, None]:
    """Yield the frames of a pipeline in gst-launch syntax. A final `appsink` is replaced."""
    try:
        arguments = shlex.split(re.sub(r"!\s*appsink[^!]*$", "", pipeline))
    except ValueError:
        raise FollowcamError("The GStreamer pipeline has an unclosed quote. Close it.") from None
    # The Y4M header gives the frame size. Rows are unpadded at widths that are multiples of 8.
    # It has no colorimetry, so the caps force the default for the frame height.
    caps = "video/x-raw,format=I420,width=[8,16384,8]"
    sink = (
        "! queue leaky=downstream max-size-buffers=1 ! videoconvert ! videoscale ! "
        f"{caps},height=[2,576,2],colorimetry=bt601;{caps},height=[578,16384,2],colorimetry=bt709 "
        "! y4menc ! fdsink"
    )
    command = [sys.executable, "-I", "-S", gstreamer.__file__]
    child = _CaptureProcess("GStreamer", command, [*arguments, *sink.split()])
    with contextlib.closing(child):
        size = re.match(r"YUV4MPEG2.* W(\d+) H(\d+)", child.read_line())
        if not size:
            raise FollowcamError(
                "The GStreamer pipeline sent no video. Test it with gst-launch-1.0."
            )
        width, height = map(int, size.groups())
        check_size(width, height, "The GStreamer image")
        while child.read_line().startswith("FRAME"):
            yield child.read_image(width, height, get_default_matrix(height), is_full_range=False)
    raise FollowcamError("The GStreamer pipeline changed its format.")
