"""Names of presets and zones, and suggestions for mistyped names."""

import json
import random
import sys

import pytest

from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.framing.commands import parse_command
from firmware_app.storage.state import StateDir


def normalize_name(name):
    return parse_command({"do": "preset", "name": name}).name


@pytest.mark.parametrize("name", ["İmam", "İ" * 40, "मंच", "เวที", "تخت\u200cسیم", "Café 2", "講台"])
def test_name_in_any_script_is_the_same_in_a_command_and_a_file(load, name):
    normalized = normalize_name(name)
    assert normalize_name(normalized) == normalized
    settings = load(f"presets:\n  {name}: {{zoom: 2}}\nloss: {{preset: {name}}}")
    assert list(settings.presets) == [settings.loss.preset] == [normalized]


def test_composed_and_decomposed_names_are_equal():
    assert normalize_name("Cafe\u0301") == normalize_name("caf\u00e9")


@pytest.mark.parametrize("name", ["", "-a", "a/b", "<b>", "a\nb", "\u0301a", "a" * 41, "a\u202eb"])
def test_invalid_name_is_rejected(name):
    with pytest.raises(FollowcamError, match="up to 40 letters"):
        normalize_name(name)


def test_every_alphanumeric_name_normalizes_idempotently():
    alphanumerics = [c for c in map(chr, range(sys.maxunicode + 1)) if c.isalnum()]
    cased = [c for c in alphanumerics if c.lower() != c]
    rng = random.Random(0)
    for first in cased:
        name = first + "".join(rng.choices([*rng.sample(alphanumerics, 3), *" -Σİ\u0301"], k=39))
        normalized = normalize_name(name)
        assert normalize_name(normalized) == normalized


def test_operator_file_from_0_5_0_with_a_combining_mark_opens(tmp_path):
    name = "İmam".lower()
    presets_and_zones = {
        "presets": {name: {"pan_deg": 5.0, "tilt_deg": 1.0, "zoom": None}},
        "zones": {
            "door": {"kind": "never", "pan_deg": [1, 2], "tilt_deg": [3, 4], "preset": None},
            name: {"kind": "fixed", "pan_deg": [4, 6], "tilt_deg": [0, 2], "preset": name},
        },
    }
    stored = {"version": 2, "paused": True, "places": presets_and_zones}
    (tmp_path / "operator.json").write_text(json.dumps(stored, ensure_ascii=False), "utf-8")
    assert StateDir(tmp_path).operator.read().model_dump(mode="json", exclude_unset=True) == stored
    assert normalize_name("İmam") == name


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("persons", "Did you mean person?"),
        ("Dogs", "Did you mean dog?"),
        ("dag", "Did you mean dog?"),
        ("dgo", "Did you mean dog?"),
        ("speed", "Did you mean max_speed_deg_s?"),
        ("people", "Choose from"),
        ("xyzzy", "Choose from"),
    ],
)
def test_only_a_close_name_is_suggested(typed, expected):
    assert suggest_names(typed, ["apple", "dog", "max_speed_deg_s", "person"]).startswith(expected)
