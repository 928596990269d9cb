"""Orders video and audio packets by timestamp, by delaying the track that arrives first.

Servers and RTSP clients synchronize the tracks by arrival time, not by timestamp.
"""

import bisect
import math
from collections.abc import Iterable
from operator import attrgetter

from firmware_app.camera.packets import Packet

# A track that lags by more counts as missing. It covers any `output.audio_delay_s`.
_MAX_SKEW_S = 1.3
# An offset between the first packets persists, so wait even for the encoder's silence padding.
_MAX_INITIAL_SKEW_S = 3.0
_get_time_s = attrgetter("time_s")


class Interleaver:
    """A reorder buffer that releases packets up to the timestamp that both tracks have reached."""

    def __init__(self, start_s: float, audio: Iterable[Packet]) -> None:
        """`audio` arrived before the first video packet, whose timestamp is `start_s`."""
        self._start_s = start_s
        self._buffer = [each for each in audio if each.time_s >= start_s]
        self._video_s = -math.inf
        self._audio_s = self._buffer[-1].time_s if self._buffer else -math.inf
        self._has_released = False

    def interleave_packet(self, packet: Packet) -> list[Packet]:
        """Add the next packet of either track, and return the packets that can now be sent."""
        if packet.time_s < self._start_s:
            return []
        bisect.insort(self._buffer, packet, key=_get_time_s)
        if packet.is_audio:
            self._audio_s = packet.time_s
        else:
            self._video_s = packet.time_s
        count = bisect.bisect(self._buffer, self._compute_watermark_s(), key=_get_time_s)
        released, self._buffer = self._buffer[:count], self._buffer[count:]
        self._has_released |= bool(released)
        return released

    def _compute_watermark_s(self) -> float:
        """Return the latest timestamp to release."""
        lagging_s, latest_s = sorted((self._video_s, self._audio_s))
        max_skew_s = _MAX_SKEW_S if self._has_released else _MAX_INITIAL_SKEW_S
        if latest_s - max(lagging_s, self._start_s) > max_skew_s:
            return latest_s
        if self._has_released or lagging_s < self._start_s:
            return lagging_s
        # The first release includes the first packet of each track.
        return max(lagging_s, next(each.time_s for each in self._buffer if each.is_audio))
