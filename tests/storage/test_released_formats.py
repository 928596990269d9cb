"""Every stored format opens whole, as each release wrote it.

`samples/0.3.0` was written by commit 8f48802 and `samples/0.5.0` by commit 4b2558c, from simulated
devices and drawn scenes. Add a directory for each release, and never regenerate an existing one.
"""

import json
import shutil
from pathlib import Path

import av
import pytest

from firmware_app.control.settings import Preset
from firmware_app.detection.store import read_card
from firmware_app.service.calibration_store import load_calibration
from firmware_app.service.preferences import Preferences
from firmware_app.service.run_log import read_run_log
from firmware_app.settings import Settings, apply_changes
from firmware_app.storage.estimator_store import EstimatorStore
from firmware_app.storage.recordings import Recordings
from firmware_app.storage.state import StateDir
from firmware_app.storage.visits import describe_video, describe_visit

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def state_dir(tmp_path):
    return shutil.copytree(SAMPLES / "0.5.0", tmp_path / "stored")


def assert_contains(loaded, stored):
    """Assert that each value in the JSON `stored` is in `loaded`, which may have further keys."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"version"}:
            assert_contains(loaded[key], stored[key])
    elif isinstance(stored, list):
        for loaded_item, stored_item in zip(loaded, stored, strict=True):
            assert_contains(loaded_item, stored_item)
    else:
        assert loaded == stored


def assert_matches_file(model, path):
    assert_contains(model.model_dump(mode="json", by_alias=True), json.loads(path.read_text()))


def count_video_frames(path):
    with av.open(path) as container:
        return sum(1 for _ in container.decode(video=0))


@pytest.mark.parametrize("release", ["0.3.0", "0.5.0"])
def test_calibration_opens(release):
    path = SAMPLES / release / "calibration.json"
    assert_matches_file(load_calibration(path, json.loads(path.read_text())["hardware"]), path)


def test_operator_state_opens(state_dir):
    assert_matches_file(StateDir(state_dir).operator.read(), state_dir / "operator.json")
    migrated = StateDir(SAMPLES / "0.3.0").operator.read()
    assert migrated.places.presets == {"home": Preset.from_pose(10, -5)}


def test_preferences_apply(state_dir):
    preferences = Preferences(
        lambda changes: Settings(**apply_changes({"state_dir": state_dir}, changes))
    )
    assert preferences.load_settings().framing.tightness == 0.4


def test_pose_and_keyframes_open(state_dir):
    state = EstimatorStore(state_dir).load()
    assert_matches_file(state.last_pose, state_dir / "head/pose.json")
    assert_matches_file(state.keyframe_map, state_dir / "head/room.json")
    assert [image.shape for image in state.images] == [(144, 192)] * 2


@pytest.mark.parametrize(
    "model", ["0.3.0/models/built", "0.5.0/models/built", "0.5.0/models/added"]
)
def test_model_card_opens(model, monkeypatch):
    monkeypatch.setenv("FOLLOWCAM_MODELS", str(SAMPLES))
    assert_matches_file(read_card(model), SAMPLES / model / "model.json")


def test_visit_is_listed_and_plays(state_dir):
    recordings = Recordings(state_dir / "recordings", 100)
    (name,) = recordings.list_latest("visit", 10)
    visit = describe_visit(recordings, name)
    assert (visit["start"], visit["seconds"]) == ("2027-01-09T14:44:33.379+00:00", 4.7)
    assert visit["picture"].endswith("picture.jpg")
    assert count_video_frames(recordings.get_path(name, "mp4")) == 95


@pytest.mark.parametrize(
    ("release", "suffix", "frame_count"), [("0.3.0", "mkv", 15), ("0.5.0", "mp4", 36)]
)
def test_video_segment_is_listed_and_plays(release, suffix, frame_count):
    recordings = Recordings(SAMPLES / release / "recordings", 100)
    (name,) = recordings.list_latest("video", 10)
    assert describe_video(recordings, name)["video"].endswith(f"video.{suffix}")
    assert count_video_frames(recordings.get_path(name, suffix)) == frame_count


def test_run_log_version_4_replays(state_dir, followcam):
    (path,) = state_dir.glob("recordings/*.run")
    (config, _), entries = read_run_log(path)
    assert set(config.presets_and_zones.presets) == {"lectern", "home"}
    assert len(config.persistent_state.images) == 2
    assert [queued.command.do for entry in entries for queued in entry.inputs.commands] == ["nudge"]
    assert "Replayed 6 frames" in followcam("replay", path).output
