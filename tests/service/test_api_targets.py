"""`Follower`'s identities, retargeting and tracks, with a synchronous detector."""

import pickle

import pytest

from firmware_app import Follower
from firmware_app.detection.worker import DetectorWorker
from firmware_app.geometry import Box
from testing.scenes import BLUE, draw_frame, draw_sprite

LEFT, RIGHT = Box(60, 130, 40, 100), Box(380, 130, 40, 100)
FRAME = draw_frame((draw_sprite(), LEFT), (draw_sprite(BLUE, (200, 200, 200)), RIGHT))


@pytest.fixture
def requests(monkeypatch):
    """The detector's requests, each of which is answered at once."""
    requests = []

    def process_request(worker, client, request):
        requests.append(request)
        worker._results[client] = worker.detector.process_request(request)

    monkeypatch.setattr(DetectorWorker, "submit_request", process_request)
    return requests


@pytest.fixture
def create_follower(requests, closing):
    rows = [("person", 0.9, LEFT), ("person", 0.9, RIGHT)]
    return lambda **options: closing(Follower(detector=lambda _: rows, **options))


def run_frames(follower, start_s, end_s):
    return [follower.update(FRAME, index / 10) for index in range(10 * start_s, 10 * end_s)][-1]


def test_every_kind_of_selection_changes_the_subject(create_follower):
    follower = create_follower(box=LEFT)
    result = run_frames(follower, 0, 2)
    follower.save_identity("left.json")
    (other,) = (each for each in result.tracks if not each.is_subject)
    selections = [
        ({"track": other.id}, RIGHT),
        ({"point": LEFT.centre}, LEFT),
        ({"box": RIGHT}, RIGHT),
        ({"identity": "left.json"}, LEFT),
    ]
    for index, (selection, expected) in enumerate(selections, 1):
        follower.set_target(**selection)
        result = run_frames(follower, 2 * index, 2 * index + 2)
        assert (result.state, result.subject) == ("tracking", index + 1)
        assert result.box.iou(expected) > 0.7
    follower.set_target("person")
    assert run_frames(follower, 10, 11).subject == 6
    assert run_frames(create_follower(identity="left.json"), 0, 2).box.iou(LEFT) > 0.7


def test_selection_before_the_first_frame_replaces_the_constructors(create_follower):
    follower = create_follower(box=LEFT)
    with pytest.raises(ValueError, match="no subject to save"):
        follower.save_identity("a.json")
    follower.set_target(box=RIGHT)
    assert follower.update(FRAME, 0).box.iou(RIGHT) > 0.9


def test_invalid_selection_is_rejected_and_the_subject_is_retained(create_follower):
    follower = create_follower(box=LEFT)
    run_frames(follower, 0, 1)
    for selection, message in [
        ({}, "Give a target"),
        ({"box": RIGHT, "identity": "a.json"}, "one of box"),
        ({"identity": "a.json"}, "Cannot read a.json"),
        ({"track": 99}, "track 99 is not"),
        ({"point": (900, 0)}, "outside"),
        ({"point": (1, 2, 3)}, "two numbers"),
        ({"box": (900, 0, 9, 9)}, "outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            follower.set_target(**selection)
    assert run_frames(follower, 1, 2).subject == 1
    with pytest.raises(ValueError, match="Both box and identity"):
        create_follower(box=LEFT, identity="a.json")


def test_whole_frame_runs_last_only_while_tracks_is_read(create_follower, requests):
    def count_previews(start_s, end_s):
        requests.clear()
        run_frames(follower, start_s, end_s)
        return sum(each.region.size == (480, 360) for each in requests)

    follower = create_follower(box=LEFT)
    result = run_frames(follower, 0, 1)
    assert count_previews(1, 3) == 0
    assert len(pickle.loads(pickle.dumps(result)).tracks) == len(result.tracks) == 2
    assert count_previews(3, 6) >= 3
    assert count_previews(6, 8) == 0
    assert len(result) == 9
