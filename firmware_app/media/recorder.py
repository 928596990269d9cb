"""Records packets as fragmented MP4: a clip of each visit, and fixed-length segments."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator

import av

from firmware_app.camera.packets import Packet
from firmware_app.errors import FollowcamError
from firmware_app.media.h264 import extract_parameter_sets
from firmware_app.media.muxer import Muxer
from firmware_app.media.settings import AudioCodec, RecordSettings
from firmware_app.storage.recordings import Recordings

_CLIP_MARGIN_S = 3.0  # of a clip, before its visit and after it
_MAX_VISIT_LATENCY_S = 5.0  # from a visit's start to the call of `begin_clip`
_MAX_BUFFER_S = 40.0
_MAX_GAP_S = 2.0
_MAX_QUOTA_FRACTION = 0.25  # for one file, since only whole files can be deleted
_FRAGMENTED_MP4_OPTIONS = {"movflags": "delay_moov+default_base_moof", "frag_duration": "500000"}


class _Mp4Writer:
    def __init__(
        self, recordings: Recordings, name: str, keyframe: Packet, audio_codec: str | None
    ) -> None:
        self.name = name
        self.parameter_sets = extract_parameter_sets(keyframe.data)
        self.start_s = keyframe.time_s
        self.end_s = keyframe.time_s
        self.size_bytes = 0
        self._file = recordings.create_file(name, "mp4")
        self._muxer = Muxer(self._file, "mp4", _FRAGMENTED_MP4_OPTIONS, keyframe, audio_codec)
        self._pending_frame: Packet | None = None

    def write_packet(self, packet: Packet) -> None:
        """Delay each video frame by one: its exact duration positions the next fragment."""
        if packet.is_audio:
            self._muxer.write_packet(packet)
        else:
            if self._pending_frame:
                self._muxer.write_packet(self._pending_frame, packet.time_s)
            self._pending_frame = packet
            self.end_s = packet.time_s
        self.size_bytes += len(packet.data)

    def close(self) -> None:
        if self._pending_frame:
            with contextlib.suppress(av.FFmpegError, OSError):  # it plays without that frame
                self._muxer.write_packet(self._pending_frame)
        self._muxer.close()
        self._file.close()


class VideoRecorder:
    """Writes clips with a pre-roll, and segments. Every file starts at a keyframe.

    A clip that exceeds its size limit, or whose H.264 parameters change, continues as segments.
    """

    def __init__(
        self, recordings: Recordings, settings: RecordSettings, audio_codec: AudioCodec | None
    ) -> None:
        self._recordings = recordings
        self._settings = settings
        self._audio_codec = audio_codec
        self._preroll: deque[Packet] = deque()
        self._keyframe_times_s: deque[float] = deque()
        # Packets after `_clip_end_s` wait here, since the subject may only be occluded.
        self._pending_packets: deque[Packet] = deque()
        self._clip: _Mp4Writer | None = None
        self._segment: _Mp4Writer | None = None
        self._pending_visit_id: str | None = None  # set until the clip's first keyframe
        self._clip_end_s = -math.inf

    def begin_clip(self, visit_id: str, start_s: float) -> None:
        """Start a clip at the last buffered keyframe at least `_CLIP_MARGIN_S` before `start_s`."""
        candidates_s = (each for each in self._keyframe_times_s if each <= start_s - _CLIP_MARGIN_S)
        from_s = max(candidates_s, default=-math.inf)
        self._pending_packets = deque(each for each in self._preroll if each.time_s >= from_s)
        self._pending_visit_id = visit_id

    def extend_clip(self, time_s: float) -> None:
        """Extend the clip to `_CLIP_MARGIN_S` after `time_s`, when the subject was visible."""
        self._clip_end_s = time_s + _CLIP_MARGIN_S

    def end_clip(self) -> None:
        clip = self._clip
        self._clip = None
        self._pending_visit_id = None
        self._pending_packets.clear()
        if clip:
            clip.close()

    def write_packet(self, packet: Packet) -> None:
        self._buffer_packet(packet)
        with self._translate_errors():
            if self._clip or self._pending_visit_id:
                self._pending_packets.append(packet)
            while self._pending_packets and self._pending_packets[0].time_s <= self._clip_end_s:
                self._add_to_clip(self._pending_packets.popleft())
            has_clip = self._clip or self._pending_visit_id
            is_clip_overflow = packet.time_s <= self._clip_end_s and not has_clip
            if self._settings.video == "always" or is_clip_overflow:
                self._add_to_segment(packet)

    def close_idle_segment(self, now_s: float) -> None:
        if self._segment and now_s - self._segment.end_s > _MAX_GAP_S:
            self._end_segment()

    def close(self) -> None:
        self.end_clip()
        self._end_segment()

    def _buffer_packet(self, packet: Packet) -> None:
        """Add `packet` to the pre-roll, which starts at the oldest keyframe a clip may need."""
        preroll = self._preroll
        times_s = self._keyframe_times_s
        preroll.append(packet)
        if packet.kind == "key":
            times_s.append(packet.time_s)
        while (
            len(times_s) > 1 and times_s[1] < packet.time_s - _CLIP_MARGIN_S - _MAX_VISIT_LATENCY_S
        ):
            times_s.popleft()
        from_s = max(times_s[0] if times_s else math.inf, packet.time_s - _MAX_BUFFER_S)
        while preroll and preroll[0].time_s < from_s:
            preroll.popleft()

    def _must_split(self, video: _Mp4Writer, packet: Packet) -> bool:
        is_large = video.size_bytes > _MAX_QUOTA_FRACTION * self._settings.quota_mb * 1e6
        return packet.kind == "key" and (
            is_large or extract_parameter_sets(packet.data) != video.parameter_sets
        )

    def _add_to_clip(self, packet: Packet) -> None:
        if self._pending_visit_id and packet.kind == "key":
            visit_id = self._pending_visit_id
            self._pending_visit_id = None
            self._clip = _Mp4Writer(self._recordings, visit_id, packet, self._audio_codec)
        if self._clip and self._must_split(self._clip, packet):
            self.end_clip()
        if self._clip:
            self._clip.write_packet(packet)

    def _add_to_segment(self, packet: Packet) -> None:
        if packet.kind == "key" and (segment := self._segment):
            is_long = packet.time_s - segment.start_s > self._settings.segment_s - 0.1
            if is_long or self._must_split(segment, packet):
                self._end_segment()
        if packet.kind == "key" and not self._segment:
            self._recordings.enforce_quota()
            name = self._recordings.begin_recording()
            try:
                self._segment = _Mp4Writer(self._recordings, name, packet, self._audio_codec)
            except BaseException:
                self._recordings.end_recording(name)
                raise
        if self._segment:
            self._segment.write_packet(packet)

    def _end_segment(self) -> None:
        segment = self._segment
        self._segment = None
        if segment:
            segment.close()
            self._recordings.end_recording(segment.name)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # includes some FFmpeg errors, which the caller reports
            raise
        except av.FFmpegError as error:
            raise FollowcamError(f"Cannot write a video: {error.strerror}.") from None
