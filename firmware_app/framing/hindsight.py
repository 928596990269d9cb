"""Revises `film`'s earlier records once it is known who the subject is."""

from collections import deque

from firmware_app.framing.offline_crop import FrameRecord
from firmware_app.framing.results import Correction, TrackedObjects, TrackSummary

_MAX_FRAME_COUNT = 1800  # of the other tracks' boxes that are retained


class RecordReviser:
    """Extends each new subject back along their track, over a gap or over a wrong choice."""

    def __init__(self, records: list[FrameRecord]) -> None:
        self._records = records
        self._tracks = deque[list[TrackSummary]](maxlen=_MAX_FRAME_COUNT)

    def add_record(
        self, record: FrameRecord, tracks: list[TrackSummary], correction: Correction | None
    ) -> None:
        """`tracks` are those in the frame of `record`. `correction` is that of its subject."""
        is_new = bool(self._tracks) and record.subject_id != self._records[-1].subject_id
        if is_new and (subject := next((each for each in tracks if each.is_subject), None)):
            wrong_id = self._records[-1].subject_id if correction else None
            if correction == "rejected":
                self._erase_subject(self._records[-1].subject_id)
            self._extend_subject(record, subject.id, wrong_id)
        self._records.append(record)
        self._tracks.append(tracks)

    def _erase_subject(self, subject_id: int) -> None:
        for index in reversed(range(len(self._records))):
            if (record := self._records[index]).subject_id != subject_id:
                return
            self._records[index] = record._replace(state="acquiring", objects=None)

    def _extend_subject(self, latest: FrameRecord, track_id: int, wrong_id: int | None) -> None:
        for age, tracks in enumerate(reversed(self._tracks), 1):
            record = self._records[-age]
            if record.objects and record.subject_id != wrong_id:
                return
            if track := next((each for each in tracks if each.id == track_id), None):
                objects = TrackedObjects(track.box, track.box, track.label)
                self._records[-age] = latest._replace(time_s=record.time_s, objects=objects)
