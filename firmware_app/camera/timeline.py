"""Joins the segments of a file whose timestamps restart or jump."""

_MAX_OVERLAP_S = 0.1
_MAX_STREAM_SKEW_S = 1.0


class Timeline:
    """The first stream to reach a discontinuity sets the new offset, and the others adopt it.

    So audio and video stay synchronized however many segments there are.
    """

    def __init__(self, offset_s: float, max_gap_s: float) -> None:
        self._initial_offset_s = offset_s
        self._latest_offset_s = offset_s
        self._max_gap_s = max_gap_s
        self._offsets_s: dict[int, float] = {}
        self._previous: dict[int, tuple[float, float]] = {}  # timestamp and duration

    def get_offset_s(self, stream_index: int) -> float:
        """What to add to the timestamps of the stream's last packet."""
        return self._offsets_s.get(stream_index, self._initial_offset_s)

    def add_packet(self, stream_index: int, timestamp_s: float, duration_s: float) -> None:
        """`timestamp_s` is the packet's decoding timestamp, as stored."""
        previous_s, previous_duration_s = self._previous.get(stream_index, (timestamp_s, 0.0))
        self._previous[stream_index] = timestamp_s, duration_s
        offset_s = self._offsets_s.setdefault(stream_index, self._latest_offset_s)
        if -_MAX_OVERLAP_S <= timestamp_s - previous_s <= self._max_gap_s:
            return
        continuous_offset_s = previous_s + previous_duration_s + offset_s - timestamp_s
        is_first = offset_s == self._latest_offset_s
        if is_first or abs(continuous_offset_s - self._latest_offset_s) > _MAX_STREAM_SKEW_S:
            self._latest_offset_s = continuous_offset_s
        self._offsets_s[stream_index] = self._latest_offset_s
