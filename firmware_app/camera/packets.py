"""Audio samples and encoded packets on the monotonic clock. Subprocesses need it to be light."""

import math
from typing import Literal, NamedTuple

SAMPLE_RATE_HZ = 48_000
SAMPLE_BYTES = 4  # 16-bit stereo
_MAX_DRIFT_RATIO = 1e-3
_MAX_JUMP_S = 1.0


class AudioSamples(NamedTuple):
    """Interleaved 16-bit stereo PCM at `SAMPLE_RATE_HZ`."""

    data: bytes
    time_s: float  # of the first sample


class Packet(NamedTuple):
    """An H.264 frame in Annex B format with no reordering, or an encoded audio frame."""

    data: bytes
    time_s: float
    kind: Literal["key", "delta", "audio"]

    @property
    def is_audio(self) -> bool:
        return self.kind == "audio"


class SourceClock:
    """Maps a source's timestamps to the monotonic clock with a minimum-delay filter.

    The offset is the smallest observed delay, which rejects network jitter. It may rise at
    `_MAX_DRIFT_RATIO` to follow clock drift, and is reset by a jump of `_MAX_JUMP_S`.
    """

    def __init__(self) -> None:
        self._offset_s = math.inf
        self._arrival_s = 0.0

    def convert_timestamp(self, timestamp_s: float, arrival_s: float) -> float:
        offset_s = self._offset_s + _MAX_DRIFT_RATIO * (arrival_s - self._arrival_s)
        if not 0 <= arrival_s - timestamp_s - offset_s < _MAX_JUMP_S:
            offset_s = arrival_s - timestamp_s
        self._offset_s = offset_s
        self._arrival_s = arrival_s
        return timestamp_s + offset_s
