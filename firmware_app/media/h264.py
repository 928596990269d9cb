"""Low-latency H.264 encoding, on a V4L2 hardware encoder or x264."""

import contextlib
import math
import re
from fractions import Fraction
from typing import Any, NamedTuple

import av

from firmware_app.camera.packets import Packet

VIDEO_TIME_BASE = Fraction(1, 90_000)
HARDWARE_ENCODER = "h264_v4l2m2m"
SOFTWARE_ENCODER = "libx264"
_KEYFRAME_INTERVAL_S = 1.0
_BITS_PER_PIXEL = 0.15
_START_CODE = rb"\x00\x00\x01"
_PARAMETER_SET = re.compile(
    rb"%b[\x27\x28\x47\x48\x67\x68].*?(?=\x00?%b|\Z)" % (_START_CODE, _START_CODE), re.S
)
_X264_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "22"}


class RawFrame(NamedTuple):
    """A limited-range I420 array, its colour matrix and its monotonic timestamp."""

    data: Any
    matrix: str
    time_s: float


def build_colour_tags(matrix: str) -> dict[str, str]:
    """Return FFmpeg's colour options. Without them a player guesses from the frame size."""
    tags = {"color_primaries": "bt709", "color_trc": "bt709"}
    return tags | {"colorspace": matrix, "color_range": "tv"}


def extract_parameter_sets(data: bytes) -> bytes:
    """Return a packet's SPS and PPS NAL units, which must be constant within a file."""
    return b"".join(b"\0" + each for each in dict.fromkeys(_PARAMETER_SET.findall(data[:2048])))


class VideoEncoder:
    """Encodes with a keyframe every second, on the first of `encoder_names` that opens."""

    def __init__(
        self, encoder_names: tuple[str, ...], fps: float, bitrate_kbps: int | None
    ) -> None:
        self._encoder_names = encoder_names
        self._fps = fps
        self._bitrate_kbps = bitrate_kbps
        self._codec: Any = None
        self._format: object = None
        self._parameter_sets = b""
        self._last_keyframe_s = -math.inf
        self._last_pts = -1

    def encode(self, raw: RawFrame) -> list[Packet]:
        frame: Any = av.VideoFrame.from_numpy_buffer(raw.data, format="yuv420p")
        if (frame_format := (frame.width, frame.height, raw.matrix)) != self._format:
            self._codec = self._open_first_codec(*frame_format)
            self._format = frame_format
            self._last_keyframe_s = -math.inf
        frame.pts = max(round(raw.time_s / VIDEO_TIME_BASE), self._last_pts + 1)
        self._last_pts = frame.pts
        frame.time_base = VIDEO_TIME_BASE
        if raw.time_s - self._last_keyframe_s > _KEYFRAME_INTERVAL_S - 0.01:
            frame.pict_type = av.video.frame.PictureType.I
            self._last_keyframe_s = raw.time_s
        return self._convert_packets(self._codec.encode(frame))

    def flush(self) -> list[Packet]:
        return self._convert_packets(self._codec.encode(None)) if self._codec else []

    def _convert_packets(self, encoded: list[Any]) -> list[Packet]:
        """Prefix each keyframe with the SPS and PPS, which a hardware encoder sends only once."""
        packets = []
        for each in encoded:
            data = bytes(each)
            time_s = float((each.pts or 0) * VIDEO_TIME_BASE)
            in_band = extract_parameter_sets(data)
            self._parameter_sets = in_band or self._parameter_sets
            if in_band and len(data) <= len(in_band) + 2:
                continue
            if each.is_keyframe and not in_band:
                data = self._parameter_sets + data
            packets.append(Packet(data, time_s, "key" if each.is_keyframe else "delta"))
        return packets

    def _open_first_codec(self, *frame_format: Any) -> Any:
        for name in self._encoder_names[:-1]:
            with contextlib.suppress(av.FFmpegError, ValueError):
                return self._open_codec(name, *frame_format)
        return self._open_codec(self._encoder_names[-1], *frame_format)

    def _open_codec(self, name: str, width_px: int, height_px: int, matrix: str) -> Any:
        default_bps = max(_BITS_PER_PIXEL * width_px * height_px * self._fps, 1e6)
        bitrate_bps = str(round(1000 * self._bitrate_kbps if self._bitrate_kbps else default_bps))
        codec: Any = av.CodecContext.create(name, "w")
        codec.width = width_px
        codec.height = height_px
        codec.pix_fmt = "yuv420p"
        codec.time_base = VIDEO_TIME_BASE
        codec.framerate = Fraction(round(self._fps))
        codec.gop_size = 600
        codec.max_b_frames = 0
        codec.bit_rate = 0
        codec.thread_type = "SLICE"
        codec.thread_count = 1 + width_px * height_px // 1_000_000
        x264_options = _X264_OPTIONS | {"maxrate": bitrate_bps, "bufsize": bitrate_bps}
        rate_options = x264_options if name == SOFTWARE_ENCODER else {"b": bitrate_bps}
        codec.options = build_colour_tags(matrix) | rate_options
        codec.open()
        return codec
