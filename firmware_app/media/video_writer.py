"""Writes H.264 video files, for the offline commands."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from firmware_app.camera.raw_image import RawImage
from firmware_app.errors import FollowcamError
from firmware_app.files import PRIVATE_FILE_MODE, open_utf8_alias, replace_atomically
from firmware_app.geometry import Image
from firmware_app.media.audio_transcoder import AudioTranscoder
from firmware_app.media.h264 import VIDEO_TIME_BASE, build_colour_tags

_FORMATS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".avi": "avi",
    "": "mp4",
}
_FAST_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "25", "threads": "1"}
_HIGH_QUALITY_OPTIONS = {"preset": "veryfast", "crf": "20"}


class VideoFileWriter:
    """Encodes frames with their timestamps, so the frame rate may vary from `fps`."""

    def __init__(
        self,
        path: Path,
        fps: float,
        is_high_quality: bool = False,
        audio_tracks: Sequence[AudioTranscoder] = (),
    ) -> None:
        self.path = path
        self._rate = Fraction(fps).limit_denominator(1001)
        self._options = _HIGH_QUALITY_OPTIONS if is_high_quality else _FAST_OPTIONS
        self._audio_tracks = audio_tracks
        # AVI stores a chunk for every tick.
        self._time_base = 1 / self._rate if path.suffix.lower() == ".avi" else VIDEO_TIME_BASE
        self._file: Any = None
        self._size_px: tuple[int, int] | None = None
        self._start_s = 0.0
        self._last_pts = -1

    def write_frame(self, image: Image | RawImage, time_s: float) -> None:
        raw_image = image if isinstance(image, RawImage) else RawImage((image,))
        self._size_px = self._size_px or raw_image.size_px
        if raw_image.size_px != self._size_px:  # a camera may reconnect at another size
            raw_image = raw_image.crop_and_resize(raw_image.bounds, self._size_px)
        planes = raw_image.to_i420()
        with self._translate_errors():
            if self._file is None:
                self._open_file(planes.shape[1], len(planes) * 2 // 3, raw_image.matrix, time_s)
            pts = round((time_s - self._start_s) / self._time_base)
            if pts <= self._last_pts:
                return
            self._last_pts = pts
            frame = av.VideoFrame.from_numpy_buffer(planes, format="yuv420p")
            frame.pts = pts
            frame.time_base = self._time_base
            self._encode_frame(frame)
            for track in self._audio_tracks:
                self._file.mux(track.encode_until(time_s - self._start_s + 1 / self._rate))

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = round(1 / self._rate / packet.time_base)  # for the last frame
            self._file.mux(packet)

    def close(self) -> None:
        if self._file is not None:
            with self._translate_errors(), self._file:
                self._encode_frame(None)
                for track in self._audio_tracks:
                    self._file.mux(track.flush_encoder())

    def _open_file(self, width_px: int, height_px: int, matrix: str, time_s: float) -> None:
        format_name = _FORMATS[self.path.suffix.lower()]
        with open_utf8_alias(self.path) as name:
            self._file = av.open(name, "w", format_name)
            size = {"width": width_px, "height": height_px}
            self._stream = self._file.add_stream(
                "libx264", self._rate, self._options | build_colour_tags(matrix), **size
            )
            self._stream.codec_context.time_base = self._time_base
            for track in self._audio_tracks:
                track.add_to_file(self._file, time_s)
            self._file.start_encoding()
        self._start_s = time_s

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise FollowcamError(
                f"Cannot write a video in {self.path.parent}: {error.strerror}. Check the disk."
            ) from None


@contextlib.contextmanager
def open_video_writer(
    path: Path,
    fps: float,
    is_high_quality: bool = False,
    audio_tracks: Sequence[AudioTranscoder] = (),
) -> Iterator[Callable[[Image | RawImage, float], None]]:
    """Yield a function that writes an image at a time in seconds. `path` appears atomically."""
    if path.suffix.lower() not in _FORMATS:
        raise FollowcamError(
            f"{path.name} is not a supported video format, so end the name with .mp4."
        )
    with (
        replace_atomically(path, PRIVATE_FILE_MODE) as temporary_path,
        contextlib.closing(
            VideoFileWriter(temporary_path, fps, is_high_quality, audio_tracks)
        ) as video,
        ThreadPoolExecutor(1) as encoder,  # encodes a frame while the caller prepares the next
    ):
        pending = encoder.submit(lambda: None)

        def submit_frame(image: Image | RawImage, time_s: float) -> None:
            nonlocal pending
            pending.result()
            pending = encoder.submit(video.write_frame, image, time_s)

        yield submit_frame
        pending.result()
