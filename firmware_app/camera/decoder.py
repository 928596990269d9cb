"""Decodes files and streams with continuous timestamps. It imports PyAV, which is slow to load."""

import contextlib
import functools
import math
import threading
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np

from firmware_app.camera.files import Frame, check_size
from firmware_app.camera.raw_image import ColorMatrix, RawImage, get_default_matrix
from firmware_app.camera.settings import MAX_FRAME_PIXELS
from firmware_app.camera.timeline import Timeline
from firmware_app.errors import FollowcamError
from firmware_app.files import open_utf8_alias

# PyAV before 19, as on Python 3.10, rejects non-UTF-8 metadata. Later releases lack this option.
LENIENT_METADATA_OPTIONS: Any = (
    {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
)
_HDR_TRANSFERS = {16, 18}  # PQ and HLG
_BT2020_MATRICES = {9, 10}
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:out_color_matrix=bt709:out_range=tv"
_ROTATION_FILTERS = {
    0: (),
    1: (("transpose", "cclock"),),
    2: (("hflip", None), ("vflip", None)),
    3: (("transpose", "clock"),),
}
_MAX_TIMESTAMP_GAP_S = 10.0  # in formats that allow discontinuities, such as MPEG-TS
_DURATION_TOLERANCE_S = 0.25
_PLANAR_FORMATS = {f"yuv{j}{kind}p" for j in ("", "j") for kind in (420, 422, 444)}
_COLORSPACE_BT709 = 1
_COLORSPACE_UNSPECIFIED = 2
_FULL_RANGE = 2


@contextlib.contextmanager
def open_video_file(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FollowcamError(f"{path} is not a video file or a directory. Check the path.")
    with open_utf8_alias(path) as name:
        try:
            container = av.open(name, "r", **LENIENT_METADATA_OPTIONS)
        except av.FFmpegError:
            raise FollowcamError(
                f"{path} is not a video, or is damaged. Check that it plays."
            ) from None
        with container:
            yield container


def get_video_stream(container: Any, name: object) -> Any:
    """Return the first decodable video stream that is not cover art. `name` is for errors."""
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic:
            check_size(stream.codec_context.width, stream.codec_context.height, name)
            return stream
    raise FollowcamError(f"{name} has no video that can be decoded. Use H.264 or MJPEG.")


def get_audio_streams(container: Any) -> list[Any]:
    return [stream for stream in container.streams.audio if stream.codec_context]


def get_default_audio_stream(container: Any) -> Any:
    """Return the audio stream with the default flag, else the first, else None."""
    flag = av.stream.Disposition.default
    return max(get_audio_streams(container), key=lambda s: bool(s.disposition & flag), default=None)


def _allows_discontinuities(container: Any) -> bool:
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def read_packets(container: Any, video: Any) -> Iterator[Any]:
    """Yield a file's video and audio packets, on a continuous timeline that `video` starts."""
    max_gap_s = _MAX_TIMESTAMP_GAP_S if _allows_discontinuities(container) else math.inf
    timeline = Timeline(-float((video.start_time or 0) * video.time_base), max_gap_s)
    for packet in container.demux(video, *get_audio_streams(container)):
        index = packet.stream.index
        tick_s = float(packet.stream.time_base)
        if packet.dts is not None:
            timeline.add_packet(index, packet.dts * tick_s, (packet.duration or 0) * tick_s)
            packet.dts += round(timeline.get_offset_s(index) / tick_s)
        if packet.pts is not None:
            packet.pts += round(timeline.get_offset_s(index) / tick_s)
        yield packet


@functools.lru_cache(maxsize=4)
def _build_graph(
    source: tuple[int, int, str], filters: tuple[tuple[str, str | None], ...], _thread_id: int
) -> Any:
    """Build a filter graph. It is cached per thread: libswscale's HDR table takes seconds."""
    graph = av.filter.Graph()
    width, height, pixel_format = source
    buffer = graph.add(
        "buffer", f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1/1"
    )
    nodes = [graph.add(*each) for each in filters]
    graph.link_nodes(buffer, *nodes, graph.add("buffersink")).configure()
    return graph


def to_raw_image(frame: Any, time_s: float | None = None) -> RawImage:
    """Wrap a decoded frame's planes without copying them, and trim its size to even."""
    if frame.format.name not in _PLANAR_FORMATS:
        image = RawImage((frame.to_ndarray(format="bgr24"),), time_s=time_s)
    else:
        planes = tuple(
            np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[:, : plane.width]
            for plane in frame.planes
        )
        matrix: ColorMatrix = "bt709" if frame.colorspace == _COLORSPACE_BT709 else "smpte170m"
        if frame.colorspace == _COLORSPACE_UNSPECIFIED:
            matrix = get_default_matrix(frame.height)
        image = RawImage(planes, matrix, frame.color_range == _FULL_RANGE, time_s)
    if min(image.size_px) % 2 or max(image.size_px) % 2:  # chroma covers pixels in pairs
        width_px, height_px = (side // 2 * 2 for side in image.size_px)
        luma, *chroma = image.planes
        image = image._replace(planes=(luma[:height_px, :width_px], *chroma))
    return image._replace(is_predicted=not frame.key_frame)


class VideoDecoder:
    """Decodes to upright SDR frames with square pixels."""

    def __init__(self, stream: Any, name: object) -> None:
        self._stream = stream
        self._name = name
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        self.is_converting = False  # whether the last frame differed from the coded one
        self.error_count = 0

    def decode_packet(self, packet: Any) -> list[Any]:
        """Return the decoded frames, or none if `packet` is damaged. None flushes the decoder."""
        try:
            return [self._convert_frame(frame) for frame in self._stream.decode(packet)]
        except av.EOFError:  # already flushed
            return []
        except av.FFmpegError:
            self.error_count += 1
            return []

    def _convert_frame(self, frame: Any) -> Any:
        stream = self._stream
        if stream.container.format.name == "avi" and stream.codec_context.has_b_frames:
            frame.pts = None  # AVI stores only decoding order, and FFmpeg's guess is wrong
        aspect_ratio = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        width = max(round(frame.width * float(aspect_ratio) / 2) * 2, 2)
        scale = f"w={width}:h={frame.height}:threads=1"
        filters: tuple[tuple[str, str | None], ...] = ()
        if frame.color_trc in _HDR_TRANSFERS or frame.colorspace in _BT2020_MATRICES:
            filters = ("scale", f"{scale}:{_TO_SDR}"), ("format", "yuv420p")
        elif abs(width - frame.width) > 1:
            filters = (("scale", scale),)
        filters += _ROTATION_FILTERS[round(frame.rotation / 90) % 4]
        self.is_converting = bool(filters)
        if not filters:
            return frame
        check_size(width, frame.height, self._name)
        source = frame.width, frame.height, frame.format.name
        graph = _build_graph(source, filters, threading.get_ident())
        graph.push(frame)
        converted = graph.pull()
        converted.time_base = stream.time_base
        return converted


class VideoFileReader:
    """Decodes every frame of a video file, at the size of the first frame."""

    def __init__(self, path: Path, default_fps: float) -> None:
        self._path = path
        self.is_damaged = False  # known once every frame has been read
        with open_video_file(path) as container:
            video = get_video_stream(container, path)
            fps = float(video.average_rate or video.guessed_rate or 0)
            self.fps = fps if 0 < fps <= 1000 else default_fps
            duration = Fraction(container.duration or 0, av.time_base)
            duration_s = float(video.duration * video.time_base if video.duration else duration)
            # `video.frames` would include those that an edit list discards.
            self.frame_count = max(round(duration_s * self.fps), 0)

    def read_frames(self) -> Generator[Frame, None, None]:
        for frame, time_s in self._convert_frames("bgr24"):
            yield Frame(np.ascontiguousarray(frame.to_ndarray()), time_s)

    def read_raw_images(self) -> Iterator[RawImage]:
        """The same frames as `read_frames`, in their own pixel format."""
        return (to_raw_image(*each) for each in self._convert_frames(None))

    def _convert_frames(self, pixel_format: str | None) -> Iterator[tuple[Any, float]]:
        """Yield each frame and its time. A missing or non-increasing one advances by 1 / `fps`."""
        reformatter = av.video.reformatter.VideoReformatter()
        size_px = None
        time_s = -math.inf
        for frame, timestamp_ms in self._decode_frames():
            size_px = size_px or (frame.width, frame.height)
            if timestamp_ms is not None and timestamp_ms / 1000 > time_s:
                time_s = timestamp_ms / 1000
            else:
                time_s = max(time_s + 1 / self.fps, 0.0)
            converted = reformatter.reformat(
                frame, *size_px, pixel_format, interpolation="BICUBIC", threads=1
            )
            yield converted, time_s
        if size_px is None:
            raise FollowcamError(
                f"{self._path} has no frame that can be decoded. Convert it to H.264."
            )

    def _decode_frames(self) -> Iterator[tuple[Any, float | None]]:
        with open_video_file(self._path) as container:
            video = get_video_stream(container, self._path)
            video.codec_context.thread_type = "AUTO"
            decoder = VideoDecoder(video, self._path)
            tick_s = float(video.time_base)
            end_s = 0.0

            def read_video_packets() -> Iterator[Any]:
                nonlocal end_s
                with contextlib.suppress(av.FFmpegError):  # the file ends where it is damaged
                    for packet in read_packets(container, video):
                        end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                        end_s = max(end_s, float(end * packet.stream.time_base))
                        if packet.stream is video and packet.size:
                            yield packet
                yield None

            for packet in read_video_packets():
                for frame in decoder.decode_packet(packet):
                    yield frame, None if frame.pts is None else frame.pts * tick_s * 1000
            declared_duration = 0 if _allows_discontinuities(container) else container.duration or 0
            missing_s = declared_duration / av.time_base - end_s - (video.start_time or 0) * tick_s
            is_truncated = end_s > 0 and missing_s > _DURATION_TOLERANCE_S + 1 / self.fps
            self.is_damaged = is_truncated or decoder.error_count > 0
