"""Multiplexes encoded packets into a container, for a file or a server."""

import contextlib
import io
from fractions import Fraction
from typing import Any

import av

from firmware_app.camera.packets import SAMPLE_RATE_HZ, Packet
from firmware_app.media.audio_encoder import AUDIO_ENCODERS
from firmware_app.media.h264 import VIDEO_TIME_BASE

# By default FFmpeg buffers a video packet until the audio has reached its timestamp.
_UNBUFFERED_OPTIONS = {"flush_packets": "1", "max_interleave_delta": "1"}
_DEFAULT_FRAME_DURATION_S = 1 / 30


class Muxer:
    """Starts at the time of `keyframe`, which the caller must write. FFmpeg errors propagate."""

    def __init__(
        self,
        destination: Any,
        format_name: str,
        options: dict[str, str],
        keyframe: Packet,
        audio_codec: str | None,
    ) -> None:
        self._container: Any = av.open(destination, "w", format_name, options | _UNBUFFERED_OPTIONS)
        # The keyframe's SPS gives the frame size and the colour tags.
        with av.open(io.BytesIO(keyframe.data), "r", "h264", {"threads": "1"}) as sample:
            template = sample.streams.video[0]
            self._video = self._container.add_stream_from_template(template, opaque=True)
        self._video.time_base = VIDEO_TIME_BASE
        self._audio = audio_codec and self._container.add_stream(
            AUDIO_ENCODERS[audio_codec], SAMPLE_RATE_HZ, layout="stereo"
        )
        self._container.start_encoding()
        self._start_s = keyframe.time_s
        self._last_pts = {True: -1, False: -1}  # by `Packet.is_audio`

    def write_packet(self, packet: Packet, end_s: float | None = None) -> None:
        """Write with increasing timestamps. `end_s` is the next video frame's time, if known."""
        is_audio = packet.is_audio
        stream = self._audio if is_audio else self._video
        time_base = Fraction(1, SAMPLE_RATE_HZ) if is_audio else VIDEO_TIME_BASE
        pts = round((packet.time_s - self._start_s) / time_base)
        if is_audio and (pts <= self._last_pts[True] or not stream):
            return
        # A video frame cannot be dropped, so it is delayed. FLV timestamps are in milliseconds.
        min_step = 1 if is_audio or pts == 0 else round(0.002 / time_base)
        pts = self._last_pts[is_audio] = max(pts, self._last_pts[is_audio] + min_step)
        end_s = end_s or packet.time_s + _DEFAULT_FRAME_DURATION_S
        end_pts = round((end_s - self._start_s) / time_base)
        av_packet: Any = av.Packet(packet.data)
        av_packet.pts = av_packet.dts = pts
        av_packet.stream = stream
        av_packet.time_base = time_base
        av_packet.is_keyframe = packet.kind != "delta"
        av_packet.duration = 0 if is_audio else max(end_pts - pts, 1)
        self._container.mux(av_packet)

    def close(self) -> None:
        with contextlib.suppress(av.FFmpegError, OSError):  # truncated output still plays
            self._container.close()
