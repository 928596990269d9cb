"""Encodes live audio, resampled to stay synchronized with the monotonic clock."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, cast

import av
import av.filter

from firmware_app.camera.packets import SAMPLE_BYTES, SAMPLE_RATE_HZ, AudioSamples, Packet

AUDIO_ENCODERS = {"aac": "aac", "opus": "libopus"}
_BITRATE_BPS = 128_000
_AAC_FRAME_S = 1024 / SAMPLE_RATE_HZ
_INPUT_TIMEOUT_S = 1.5
# Stretch the audio by up to 0.5% to match its timestamps, and trim or pad at an error of 50 ms.
_RESAMPLER_OPTIONS = "async=240:min_hard_comp=0.05:first_pts=0"


class AudioEncoder:
    """Encodes gapless AAC or Opus. Missing input becomes silence, since players stall at a gap."""

    def __init__(self, codec: str, now_s: float) -> None:
        self._codec = cast(Any, av.CodecContext.create(AUDIO_ENCODERS[codec], "w"))
        self._codec.sample_rate = SAMPLE_RATE_HZ
        self._codec.layout = "stereo"
        self._codec.format = self._codec.codec.audio_formats[0].name
        self._codec.bit_rate = _BITRATE_BPS
        self._codec.time_base = Fraction(1, SAMPLE_RATE_HZ)
        self._codec.options = {"aac_coder": "fast"} if codec == "aac" else {}
        self._graph = graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_abuffer(sample_rate=SAMPLE_RATE_HZ, format="s16", layout="stereo"),
            graph.add("aresample", _RESAMPLER_OPTIONS),
            graph.add("abuffersink"),
        ).configure()
        self._start_s = now_s
        self._end_s = now_s
        self._last_input_s = now_s
        self._sample_count = 0

    def is_input_missing(self, now_s: float) -> bool:
        return now_s - self._last_input_s > 2 * _INPUT_TIMEOUT_S

    def encode(self, samples: AudioSamples | None, now_s: float) -> list[Packet]:
        """Encode `samples`. With None, pad with silence to `_INPUT_TIMEOUT_S` before `now_s`."""
        if samples:
            self._last_input_s = max(self._last_input_s, now_s)
        elif (missing_s := now_s - _INPUT_TIMEOUT_S - self._end_s) > 0.02:
            silence = bytes(round(missing_s * SAMPLE_RATE_HZ) * SAMPLE_BYTES)
            samples = AudioSamples(silence, self._end_s)
        if not (samples and samples.data):
            return []
        frame = av.AudioFrame("s16", "stereo", len(samples.data) // SAMPLE_BYTES)
        frame.planes[0].update(samples.data)
        frame.sample_rate = SAMPLE_RATE_HZ
        frame.time_base = Fraction(1, SAMPLE_RATE_HZ)
        frame.pts = round((samples.time_s - self._start_s) * SAMPLE_RATE_HZ)
        self._end_s = max(self._end_s, samples.time_s + frame.samples / SAMPLE_RATE_HZ)
        self._graph.push(frame)
        return [
            Packet(bytes(packet), self._start_s + packet.pts / SAMPLE_RATE_HZ, "audio")
            for resampled in self._pull_frames()
            for packet in self._codec.encode(resampled)
        ]

    def _pull_frames(self) -> Iterator[Any]:
        while True:
            try:
                frame: Any = self._graph.pull()
            except av.BlockingIOError:
                return
            frame.pts = self._sample_count
            self._sample_count += frame.samples
            yield frame


class SilentTrack:
    """AAC silence from `start_s`, as one encoded frame repeated."""

    def __init__(self, start_s: float) -> None:
        silence = AudioSamples(bytes(SAMPLE_RATE_HZ // 5 * SAMPLE_BYTES), 0)
        self._data = AudioEncoder("aac", 0).encode(silence, 0)[-1].data
        self._next_s = start_s

    def generate_packets(self, until_s: float) -> Iterator[Packet]:
        """Yield the remaining packets that start before `until_s`."""
        while self._next_s < until_s:
            yield Packet(self._data, self._next_s, "audio")
            self._next_s += _AAC_FRAME_S
