"""A settings file gives the intended value, or an error with its line, value and fix."""

import random
import re
from functools import reduce

import pytest
import yaml
from click.testing import CliRunner

from firmware_app.cli.main import main
from firmware_app.errors import FollowcamError
from firmware_app.files import PACKAGE_DATA_DIRECTORY

GIMBAL = "protocol: pelco-d, port: /dev/ttyS0"
LAYOUTS = (
    "{section}:\n  {entry}\n",
    "{section}:\n  {entry}\n  {other}\n",
    "{section}:\n    {other}\n    {entry}  # a comment\n",
    "{section}: {{{entry}}}\n",
    "{section}: {{ {entry}, {other} }}\n",
    "{section}: {{{other},{entry}}}\n",
    "{section}: {{\n  {other},\n  {entry},\n}}\n",
)


def get_value(settings, name):
    return reduce(getattr, name.split("."), settings)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("record: {video: following, quota_mb: 20,000}", "quota_mb: '20,000' .* as in 20000"),
        ("record: {quota_mb: 2.000}", "quota_mb: '2.000' .* Write 2000 or 2\\."),
        ("record: {segment_s: 1.125}", "'1.125' .* Write 1125 or 1.1250"),
        ("record:\n  quota_mb: 20 000", "line 2: record.quota_mb: '20 000' .* as in 20000"),
        ("record:\n  quota_mb: 20 GB", "'20 GB' .* no unit"),
        ("record:\n  segment_s: 1:30", "'1:30' is invalid"),
        ("loss: {hold_s: 1,5, search_s: 3}", "hold_s: '1,5' .* 1.5"),
        ("web: {port: 8,470}", "web.port: '8,470' is invalid"),
        ("target: {box: [1.280, 120, 80, 240]}", "box: .*1.280.* Write 1280 or 1.28"),
        ("loss: {home_deg: [1,5, 2,5]}", "home_deg: .* write 1.5"),
        ("target: {class: cat, dog}", "class: 'cat, dog' .* a list in"),
        (f"gimbal: {{{GIMBAL}, max_speed_deg_s:20}}", "'max_speed_deg_s:20' .* space after"),
        (f"gimbal: {{{GIMBAL}, moving_base:true}}", "'moving_base:true' .* space after"),
        (f"gimbal: {{{GIMBAL}, moving_base=true}}", "'moving_base=true' .* `key: value`"),
        ("mqtt: {tls:true}", "mqtt.tls: 'tls:true' .* space after"),
        ("mqtt: {password: x, tls:true}", "mqtt.tls: 'tls:true' .* space after"),
        ("mqtt: {tls}", "mqtt: Write `key: value`"),
        ("mqtt:\n  host: broker\n    tls:true", "line 2: mqtt.host: .* continues to line 3"),
        ("mqtt:\n  username: 'me\n  host: it'", "line 2: mqtt.username: .* continues to line 3"),
        ("mqtt:\n  tls:\n", "line 2: mqtt.tls: it has no value"),
        ("mqtt:\n  # host: localhost\n", "mqtt: It is empty"),
        ("mqtt:\n  host: “broker”", "host: '“broker”' .* straight"),
        ("mqtt:\n\xa0\xa0tls: true", "line 2: .* non-breaking"),
        ("record: {quota_mb: null}", "quota_mb: it has no value"),
        ("record:\n  quota:\n", "line 2: record.quota: .* Did you mean quota_mb"),
        ("zones:\n  door:\n", "line 2: zones.door: it has no value"),
        ("presets:\n  a b: {zoom: 2}\n  A-B: {zoom: 3}", "line 3: .* also set on line 2"),
        ("web: {}\n---\nweb: {}", "line 2: --- begins a second document"),
        ("web: {host: a\nrecord: {}\n", "line 1 to 2: invalid YAML"),
    ],
)
def test_ambiguous_text_is_rejected(load, text, expected):
    with pytest.raises(FollowcamError, match=expected):
        load(text)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("record: {quota_mb: 20_000}", "record.quota_mb", 20000),
        ("record: {quota_mb: 1e3}", "record.quota_mb", 1000),
        ("record: {quota_mb: 0100}", "record.quota_mb", 100),
        ("record: {segment_s: 1.1250}", "record.segment_s", 1.125),
        ("record: {video: off}", "record.video", "off"),
        ('{"record":{"quota_mb":30}}', "record.quota_mb", 30),
        ("camera: {fps: 29.970}", "camera.fps", 29.97),
        ("loss: {home_deg: [20.125,5]}", "loss.home_deg", (20.125, 5)),
        ("camera:\n  source: v4l2src !\n    jpegdec", "camera.source", "v4l2src ! jpegdec"),
        ("camera:\n  source: rtsp://a:b#c@h/1 # door", "camera.source", "rtsp://a:b#c@h/1"),
        ("mqtt: {password: no}", "mqtt.password", "no"),
        ("mqtt: {password: 'a,b',tls: on}", "mqtt.password", "a,b"),
        ("mqtt:\n  password:\n", "mqtt.password", None),
        ("profile: robot\ntarget:\n", "target.classes", ("person",)),
        ("target:\n  class:\n", "target.classes", ()),
        ("mqtt: {host: &address pi}\nweb: {host: *address}", "web.host", "pi"),
    ],
)
def test_unambiguous_text_gives_the_intended_value(load, text, name, expected):
    assert get_value(load(text), name) == expected


@pytest.mark.parametrize("layout", ["web:\n  token: {}\n", "mqtt: {{password: {}}}\n"])
@pytest.mark.parametrize(
    "secret",
    [
        *("!secret QZX", "!QZX", "!!QZX", "&QZX", "& QZX", "*QZX", "#QZX", "@QZX", "QZX #QZX"),
        *("[QZX]", "{QZX}", "{QZX: QZX}", "QZX: QZX", "“QZX”", '"QZX\\tQZX"', '"\\QZX"', "|"),
    ],
)
def test_unquoted_secret_is_rejected_and_not_printed(load, layout, secret):
    with pytest.raises(FollowcamError, match=r"line [12].*(quotes|key: value)") as error:
        load(layout.format(secret))
    assert "qzx" not in str(error.value).lower()


@pytest.mark.parametrize(
    "text",
    [
        "mqtt: {password:QZX}",
        "mqtt: {pasword:QZX}",
        "mqtt: {host: a, pasword QZX}",
        "mqtt: {password: a,QZX: b}",
        "mqtt: {password: a, QZX:b}",
        "mqtt:\n  host: a\n    pwd:QZX",
        "camera: {source: rtsp://me:a,QZX@host/1}",
        "camera:\n  source: rtsp://me:a #QZX@host/1",
        "camera: {fps: 'rtsp://me:QZX@host/1'}",
        "output: {publish: [rtmp://host/QZX, QZX]}",
    ],
)
def test_secret_under_the_wrong_key_is_not_printed(load, text):
    with pytest.raises(FollowcamError) as error:
        load(text)
    assert "qzx" not in str(error.value).lower()


def generate_number(rng):
    """Returns a number as a person might type it, and its intended value."""
    if rng.random() < 0.5:
        number = rng.choice([rng.randrange(1000, 999_999), rng.randrange(1, 999) * 1000])
        text = f"{number:,}".replace(",", rng.choice([",", ".", " ", "_", "'", "\u202f", ""]))
    else:
        number = rng.randrange(100, 9999) / 100
        text = str(number).replace(".", rng.choice(".,"))
    return rng.choice(["{}", "{}", "{}", "'{}'", "0{}", "+{}", "{} MB"]).format(text), number


def generate_password(rng):
    parts = rng.choices([*"!&*#@%,:?|>-[]{}\\`~=", " ", ": ", " #", "QZX", "QZX", "7"], k=3)
    password = "".join(parts).strip() + "QZX"
    return rng.choice(["{}", "{}", "'{}'", "\u2018{}\u2019"]).format(password), password


@pytest.mark.parametrize(
    ("name", "other", "generate"),
    [
        ("record.quota_mb", "video: following", generate_number),
        ("mqtt.password", "tls: true", generate_password),
    ],
)
def test_random_typing_is_never_misread(load, name, other, generate):
    rng = random.Random(0)
    section, key = name.split(".")
    accepted_count = 0
    for _ in range(600):
        typed, expected = generate(rng)
        if re.search(r"(^| )# ", typed):  # a comment, by any reading
            continue
        entry = key + rng.choice([": ", ": ", ": ", " : ", ":", ":  ", ":\t", "="]) + typed
        text = rng.choice(LAYOUTS).format(section=section, entry=entry, other=other)
        text = rng.choice(["", "\ufeff"]) + text.replace("\n", rng.choice(["\n", "\r\n"]))
        try:
            value = get_value(load(text), name)
        except FollowcamError as error:
            message = str(error)
        else:
            assert value == expected, text
            accepted_count += 1
            continue
        assert re.search(r"line \d", message), text
        assert "qzx" not in message.lower(), text
    assert accepted_count > 100


def test_any_password_survives_a_yaml_dump(load):
    rng = random.Random(0)
    for _ in range(100):
        password = generate_password(rng)[1]
        assert load(yaml.safe_dump({"mqtt": {"password": password}})).mqtt.password == password


def test_stop_ignores_syntax_errors_in_other_settings(tmp_path):
    path = tmp_path / "f.yaml"
    path.write_text(
        "web: {token: !secret a}\nrecord: {quota_mb: 20,000}\nrecord: {}\n"
        "gimbal: {protocol: digital, max_speed_deg_s:20}\n"
    )
    assert CliRunner().invoke(main, ["stop", "-c", str(path)]).exit_code == 0


def test_example_config_does_not_override_the_profile_shot(load):
    shipped = (PACKAGE_DATA_DIRECTORY / "config/followcam.yaml").read_text()
    assert load(shipped.replace("# profile:", "profile:")).framing.shot == "waist"
