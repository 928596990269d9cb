"""Visit segmentation, on a fake clock."""

import pytest

from firmware_app.framing.visits import SubjectObservation, VisitSegmenter
from firmware_app.geometry import Box

IMAGE_BOX = Box(0, 0, 640, 480)
MIDDLE = Box(300, 200, 40, 100)
EDGE = Box(0, 200, 40, 100)


def collect_events(*segments):
    """Each of `segments` is (start_s, end_s, subject_id, box)."""
    segmenter = VisitSegmenter()
    events = []
    for tenth in range(900):
        observations = (
            SubjectObservation(subject_id, "cat", box, 0.9, IMAGE_BOX)
            for start_s, end_s, subject_id, box in segments
            if start_s <= tenth / 10 <= end_s
        )
        events += segmenter.update(tenth / 10, next(observations, None))
    return [(event, visit.start_s, visit.last_tracked_s) for event, visit in events]


@pytest.mark.parametrize("box", [MIDDLE, EDGE])
def test_two_subjects_8_s_apart_are_two_visits(box):
    assert collect_events((1, 5, 1, box), (13, 17, 2, box)) == [
        ("start", 1, 1.5),
        ("end", 1, 5),
        ("start", 13, 13.5),
        ("end", 13, 17),
    ]


def test_occlusions_and_new_id_continue_one_visit():
    segments = (1, 4, 1, MIDDLE), (6, 9, 1, MIDDLE), (21, 24, 1, MIDDLE), (26, 30, 2, MIDDLE)
    assert collect_events(*segments) == [("start", 1, 1.5), ("end", 1, 30)]


@pytest.mark.parametrize(("start_s", "box"), [(5.1, EDGE), (9, MIDDLE)])
def test_new_id_that_is_distant_or_late_is_another_visit(start_s, box):
    events = collect_events((1, 5, 1, MIDDLE), (start_s, 12, 2, box))
    assert [each[1:] for each in events if each[0] == "end"] == [(1, 5), (start_s, 12)]


def test_track_below_confirmation_time_is_no_visit():
    assert collect_events((1, 1.3, 1, MIDDLE), (5, 5.2, 2, MIDDLE)) == []


def test_snapshot_is_replaced_only_by_higher_quality():
    events = collect_events((1, 3, 1, EDGE), (3, 6, 1, MIDDLE), (6, 9, 1, EDGE))
    assert [event for event, *_ in events] == ["start", "better picture", "end"]
