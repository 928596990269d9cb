"""Settings that are changed on the web page, which override the settings file."""

from functools import partial
from pathlib import Path

import pytest

from firmware_app.errors import FollowcamError
from firmware_app.service.preferences import Preferences
from firmware_app.settings import load_settings

FILE = Path("c.yaml")
LABELS = ("person", "cat", "dog", "bird")


def load_preferences(text=None):
    if text:
        FILE.write_text(text)
    preferences = Preferences(partial(load_settings, FILE))
    return preferences, preferences.load_settings()


def test_change_survives_a_restart_until_the_file_value_changes():
    load_preferences("framing: {shot: full}")[0].update_values({"framing.shot": "Close"}, LABELS)
    assert load_preferences("framing: {shot: full, x: 0.4}")[1].framing.shot == "close"
    assert load_preferences("framing: {shot: waist}")[1].framing.shot == "waist"


def test_profile_sets_its_defaults_but_not_the_camera_or_gimbal():
    preferences, before = load_preferences("profile: robot\ngimbal: {protocol: visca, port: x}")
    preferences.update_values({"framing.shot": "close"}, LABELS)
    preferences.update_values({"profile": "presenter"}, LABELS)
    after = load_preferences()[1]
    assert (after.framing.shot, after.loss.preset) == ("waist", "wide")
    assert (after.effective_camera, after.gimbal) == (before.effective_camera, before.gimbal)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"framing.tightness": 7}, "less than or equal to 1"),
        ({"framing.shot": {"a": 1}}, "framing.shot"),
        ({"target.class": "kat"}, "Did you mean cat"),
        ({"gimbal.port": "x"}, "cannot be changed here"),
    ],
)
def test_invalid_change_is_rejected_and_not_saved(change, message, tmp_path):
    with pytest.raises(FollowcamError, match=message):
        load_preferences("framing: {}")[0].update_values(change, LABELS)
    assert not (tmp_path / "state/preferences.json").exists()


def test_damaged_preferences_file_does_not_prevent_startup(tmp_path, caplog):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/preferences.json").write_text("{")
    preferences, settings = load_preferences("framing: {shot: full}")
    assert (settings.framing.shot, "are not used" in caplog.text) == ("full", True)
    preferences.update_values({"framing.shot": "waist"}, LABELS)
    assert load_preferences()[1].framing.shot == "waist"


def test_saved_class_is_dropped_when_the_model_changes():
    load_preferences("framing: {}")[0].update_values({"target.class": "cat"}, LABELS)
    assert load_preferences()[1].target.classes == ("cat",)
    assert load_preferences("detector: {model: foxes}")[1].target.classes == ()


def test_profile_from_the_page_overrides_the_example_file_until_that_changes():
    example = (Path(__file__).parents[2] / "config/followcam.yaml").read_text()
    preferences, _ = load_preferences(example)
    preferences.update_values({"profile": "presenter"}, LABELS)
    assert load_preferences()[1].framing.shot == "waist"
    preferences.update_values({"profile": "Visitor"}, LABELS)
    settings = load_preferences()[1]
    assert (settings.target.classes, settings.framing.shot) == (("cat", "dog", "bird"), "auto")
    assert load_preferences(example.replace("class: person", "class: dog"))[1].target.classes == (
        "dog",
    )
    load_preferences(example)[0].update_values({"profile": None}, LABELS)
    assert load_preferences()[1].target.classes == ("person",)


def test_shot_is_rejected_while_framing_size_overrides_it():
    with pytest.raises(FollowcamError, match=r"framing\.size"):
        load_preferences("framing: {size: 0.5}")[0].update_values({"framing.shot": "close"}, LABELS)
