"""Target loss and recovery on real video, with the real detector and re-identification."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest

from benchmarks.folds import list_clips
from benchmarks.recovery import occlude_target
from benchmarks.reported_failures import ends_on_subject
from benchmarks.retention import BASELINES_PATH, create_held_out_follower, extract_metrics
from benchmarks.strangers import Run, execute_run, load_people
from firmware_app.camera.files import Frame, VideoReader
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.plans import STARTS
from firmware_app.evaluation.runs import score_runs
from firmware_app.evaluation.sequences import find_sequences
from firmware_app.framing.settings import TargetSettings
from firmware_app.geometry import Box


def run_follower(shared, name, frame_count, occlusion=None, start=0, latency_frames=1):
    """Return two arrays with an entry for each frame: whether it is tracking, and the IoU."""
    (sequence,) = find_sequences([shared / "data/otb" / name])
    ground_truth = sequence.ground_truth
    gap = slice(start, start + 30)
    images = [image for (image, _), _ in zip(sequence.video, range(frame_count), strict=False)]
    if occlusion:
        images[gap] = occlude_target(occlusion, images[gap], ground_truth[gap], random.Random(0))
    follower = OfflineFollower(Detector(), "default", 0.0, latency_frames)
    follower.init(images[0], Box(*ground_truth[0].tolist()))
    updates = map(follower.update, images[1:])
    results = [
        (ok, box.iou(Box(*t))) for (ok, box), t in zip(updates, ground_truth[1:], strict=False)
    ]
    return np.array([(True, 1), *results]).T


@pytest.mark.parametrize("name", ["Man", "Human8", "Bird2"])
def test_recovers_after_appearance_change_during_blackout(shared, model, name):
    is_tracking, ious = run_follower(shared, name, 72, "blacked out", start=12)
    assert not is_tracking[14:42].any()
    assert (is_tracking * ious)[42:].max() > 0.3


def test_occluding_photograph_is_not_tracked(shared, model):
    is_tracking, ious = run_follower(shared, "David3", 190, "covered", start=130)
    assert not is_tracking[140:160].any()
    assert is_tracking[-1] * ious[-1] > 0.5


@pytest.mark.parametrize(("name", "start"), [("Bolt", 87), ("Bolt", 157), ("Basketball", 255)])
def test_teammate_is_not_acquired_during_occlusion(shared, model, name, start):
    is_tracking, ious = run_follower(shared, name, start + 60, "covered", start=start)
    assert is_tracking[-1] * ious[-1] > 0.3


def test_recovers_after_lighting_change_during_occlusion(shared, model):
    is_tracking, ious = run_follower(shared, "Man", 74, "covered", start=14)
    assert is_tracking[-1] * ious[-1] > 0.5


@pytest.mark.parametrize("latency_frames", [1, 6])
def test_occluder_does_not_contaminate_the_appearance_model(shared, model, latency_frames):
    assert run_follower(shared, "Lemming", 460, latency_frames=latency_frames)[1][-10:].min() > 0.5


@pytest.mark.parametrize("latency_frames", [1, 6])
def test_gradual_occlusion_is_reported_as_loss(shared, model, latency_frames):
    assert not run_follower(shared, "Lemming", 352, latency_frames=latency_frames)[0][344:].all()


def collect_indoor_states(shared, frame_indices):
    clip = VideoReader(shared / "data/clips/one-by-one-person-detection.mp4")
    images = {
        i: f.image
        for i, f in zip(range(max(frame_indices) + 1), clip, strict=False)
        if i in frame_indices
    }
    follower = OfflineFollower(Detector(), latency_s=0.0)
    follower.start(TargetSettings(**{"class": "person", "give_up_s": "never"}))
    return [
        follower.process_frame(Frame(images[i], tick / 10)).state
        for tick, i in enumerate(frame_indices)
    ]


@pytest.mark.parametrize(("entry_frame", "is_acquired"), [(60, True), (220, False), (735, False)])
def test_only_the_original_subject_is_reacquired_after_absence(
    shared, model, entry_frame, is_acquired
):
    frame_indices = [*range(150, 205), *[0] * 30, *range(entry_frame, entry_frame + 70)]
    states = collect_indoor_states(shared, frame_indices)
    assert states[20] == "tracking"
    assert ("tracking" in states[70:]) == is_acquired


@pytest.mark.parametrize(("start", "end"), [(150, 205), (650, 710), (1153, 1205), (1317, 1368)])
def test_background_is_not_tracked_after_the_subject_exits(shared, model, start, end):
    states = collect_indoor_states(shared, [*range(start, end), *[0] * 40])
    assert states[10] == "tracking"
    assert "tracking" not in states[-30:]


def test_stranger_who_enters_where_the_subject_left_is_not_tracked(shared, model):
    person = next(each for each in load_people() if each.name == "panelled-shirt")
    # Played backwards, he leaves by the door through which another man enters 6 s later.
    frame_indices = [*range(person.start_frames[-1], 305, -1), *range(14, 80)]
    outputs = execute_run(create_held_out_follower, Run(person, frame_indices, False, "b"))
    assert outputs[10]
    assert not any(outputs[-60:])


def test_recovers_without_the_reidentification_model(shared, model, tmp_path, monkeypatch):
    shutil.copytree(
        model / "yolov4-tiny", tmp_path / "yolov4-tiny", ignore=shutil.ignore_patterns("float.*")
    )
    monkeypatch.setenv("FOLLOWCAM_MODELS", str(tmp_path))
    assert Detector().embedder is None
    is_tracking, ious = run_follower(shared, "David3", 190, "blacked out", start=130)
    assert is_tracking[-1] * ious[-1] > 0.5


@pytest.mark.parametrize("name", ["swap", "close-up", "night", "spotlight"])
def test_user_reported_clips_end_on_the_subject(shared, model, name):
    (sequence,) = find_sequences([shared / "data/reports" / name])
    assert ends_on_subject(OfflineFollower(Detector()), sequence)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "names",
    [
        pytest.param(["PETS09-S2L1"], marks=pytest.mark.slow),
        ["drone_biker", "tld_pedestrian2", "uav_group3_2", "vot_traffic"],
    ],
    ids=["crowds", "long"],
)
def test_metrics_do_not_regress_from_baselines(shared, model, names):
    """A run's score is sensitive to its start, so the tolerance applies to the mean."""
    baselines = json.loads(BASELINES_PATH.read_text())
    changes = []
    for fold, sequence in list_clips("crowds") + list_clips("long"):
        if sequence.name in names:
            score = score_runs({"": partial(create_held_out_follower, fold)}, sequence, STARTS)[""]
            changes.append(
                [v - baselines[sequence.name][k] for k, v in extract_metrics(score).items()]
            )
    held, wrong, auc = np.mean(changes, axis=0)
    assert len(changes) == len(names)
    assert min(held, -wrong, auc) > -0.06
