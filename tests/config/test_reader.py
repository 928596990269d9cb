import re

import pytest

from firmware_app.errors import FollowcamError
from firmware_app.files import PACKAGE_DATA_DIRECTORY
from firmware_app.settings import Settings

VALID_YAML = (
    "camera:\n  source: 0\n  hfov_deg: 70\ntarget:\n  box: [1, 2, 30, 40]\ngimbal:\n  "
    "protocol: pelco-d\n  port: /dev/ttyS0\n  endless_pan: true\n"
)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + VALID_YAML.encode(),
        VALID_YAML.encode("utf-16"),
        VALID_YAML.replace("\n", "\r\n"),
        VALID_YAML.replace("camera", "Camera")
        .replace("pelco-d", "Pelco_D")
        .replace("hfov_deg", "HFOV-DEG"),
        VALID_YAML.replace("70", '"70"').replace("true", "Yes"),
        VALID_YAML.replace("[1, 2, 30, 40]", "1,2,30,40"),
        f"---\n# mine\n{VALID_YAML}framing:\n\n\n",
    ],
)
def test_encoding_case_and_formatting_variants_load_identically(load, content):
    assert load(content).model_dump() == load(VALID_YAML).model_dump()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            VALID_YAML.replace("hfov_deg", "hfov"),
            "line 3: camera.hfov: there is no such setting. Did you mean hfov_deg?",
        ),
        (
            VALID_YAML.replace("gimbal", "gimble"),
            "line 6: gimble: there is no such setting. Did you mean gimbal?",
        ),
        (
            VALID_YAML.replace("70", "700"),
            "line 3: camera.hfov_deg: '700' is invalid. Input should be less than or equal to 170",
        ),
        (VALID_YAML.replace("70", "70,5"), "line 3: camera.hfov_deg: '70,5' is invalid"),
        (VALID_YAML.replace("70", ".nan"), "line 3: camera.hfov_deg"),
        (
            VALID_YAML.replace("pelco-d", "pelco"),
            "line 7: gimbal.protocol: 'pelco' is invalid. There is no such protocol. "
            "Did you mean pelco-d?",
        ),
        (
            VALID_YAML + "  options: {adress: 2}\n",
            "line 10: gimbal.options.adress: there is no such setting. Did you mean address?",
        ),
        (
            VALID_YAML + "  pan_limits_deg: [9, -9]\n",
            r"line 10: gimbal.pan_limits_deg: '\[9, -9]' is invalid. Give the lower limit first",
        ),
        (VALID_YAML.replace("  port: /dev/ttyS0\n", ""), "line 6: gimbal.port: a value is missing"),
        (
            VALID_YAML.replace("30, 40", "0, 40"),
            "line 5: target.box: .* Give x, y, width and height",
        ),
        (VALID_YAML + "camera:\n  fps: 5\n", "line 10: camera: it is also set on line 1"),
        (VALID_YAML.replace("  source", "\tsource"), "line 2: .* Use spaces, not tabs"),
        ("camera:\n  source:0\n", "line 1: camera: expected `key: value` settings under it"),
        ("just words", "line 1: expected sections"),
        ("a: &a [*a]", "nested too deeply or has too many values"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1,1,1,1,1,1]\nb: &b ["
            + "*a," * 99
            + "]\nc: ["
            + "*b," * 99
            + "]",
            "too many values",
        ),
        ("a: " + "[" * 5000, "not YAML"),
        (b"\x89PNG\x00", "not YAML"),
        ("#" * 70000, "over the limit of 64 kB"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_error_names_the_line_key_cause_and_fix(load, text, expected):
    with pytest.raises(FollowcamError, match=expected.replace("?", r"\?")):
        load(text)


def test_strings_are_not_coerced_and_errors_omit_secrets(load):
    assert load("web: {token: 007}").web.token == "007"
    with pytest.raises(FollowcamError) as error:
        load("web: {token: s\u00e9cret}")
    assert "cret" not in str(error.value)


def test_empty_file_has_safe_defaults_and_paths_are_relative_to_the_file(
    load, tmp_path, monkeypatch
):
    assert (load("").web.host, load("").gimbal, load("").record.video) == ("127.0.0.1", None, "off")
    monkeypatch.chdir("/")
    settings = load("camera: {source: a.mp4}\nstate_dir: here")
    assert (settings.camera.source, settings.state_dir) == (
        str(tmp_path / "a.mp4"),
        tmp_path / "here",
    )


def test_example_config_lists_every_setting_and_loads_when_uncommented(load):
    shipped = (PACKAGE_DATA_DIRECTORY / "config/followcam.yaml").read_text()
    assert load(shipped).target.classes == ("person",)
    uncommented = load(re.sub(r"(?m)^( *)# (?= *[a-z_]+:( |$))", r"\1", shipped))
    assert uncommented.model_fields_set == set(Settings.model_fields)
    for name in set(Settings.model_fields) - {"state_dir", "profile", "presets", "zones"}:
        section = getattr(uncommented, name)
        assert section.model_fields_set == set(type(section).model_fields)
    assert uncommented.loss.model_dump() == Settings().loss.model_dump() | {"preset": "wide"}
