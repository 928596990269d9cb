"""Permissions of saved files, and file names that are not UTF-8."""

import os
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from firmware_app.camera.settings import redact_source
from firmware_app.files import (
    PRIVATE_FILE_MODE,
    create_private_directory,
    save_file,
    save_private_file,
)
from firmware_app.geometry import Box
from firmware_app.media.video_writer import open_video_writer
from firmware_app.storage.recordings import Recordings
from testing.scenes import draw_frame, draw_sprite

SERVICE_UID = 54321
LATIN_1 = os.fsdecode(b"caf\xe9")


@pytest.fixture(autouse=True)
def _zero_umask():
    umask = os.umask(0)
    yield
    os.umask(umask)


@pytest.fixture
def service_directory(tmp_path):
    """A directory that belongs to the service's user."""
    if os.geteuid():
        pytest.skip("needs root")
    (directory := tmp_path / "porch").mkdir(0o750)
    os.chown(directory, SERVICE_UID, SERVICE_UID)
    return directory


def create_recordings(directory):
    recordings = Recordings(directory, quota_mb=1)
    for suffix in ("run", "mp4"):
        recordings.create_file(recordings.begin_recording(), suffix).close()


def create_outputs(directory):
    create_recordings(directory / "a/recordings")
    save_private_file(directory / "b/c/state.json", b"old")
    save_private_file(directory / "b/c/state.json", b"new")
    create_private_directory(directory / "views")
    save_file(directory / "doctor.jpg", b"", PRIVATE_FILE_MODE)
    with open_video_writer(directory / "replay.mp4", 30) as add_frame:
        add_frame(draw_frame(), 0.0)
    assert (directory / "b/c/state.json").read_bytes() == b"new"
    paths = list(directory.rglob("*"))
    assert len(paths) == 10
    return paths


def test_video_and_state_are_unreadable_by_other_users(tmp_path):
    tmp_path.chmod(0o755)
    assert {path.stat().st_mode & 0o777 for path in create_outputs(tmp_path)} == {0o640, 0o750}
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_files_that_root_saves_inherit_the_directory_owner(service_directory):
    assert {
        (path.stat().st_uid, path.stat().st_gid) for path in create_outputs(service_directory)
    } == {(SERVICE_UID, SERVICE_UID)}


def test_root_follows_no_symlink_in_the_service_directory(service_directory, tmp_path):
    (outside := tmp_path / "elsewhere").mkdir()
    (outside / "file").write_text("root's")
    (service_directory / "state.json").symlink_to(outside / "file")
    (service_directory / "views").symlink_to(outside)
    save_private_file(service_directory / "state.json", b"new")
    with pytest.raises(OSError, match="views is a link"):
        save_private_file(service_directory / "views/more/file", b"new")
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("file", "root's")]


def test_symlink_in_own_directory_is_followed(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "state").symlink_to("disk")
    save_private_file(Path("state/token"), b"secret", 0o600)
    assert (tmp_path / "disk/token").stat().st_mode & 0o777 == 0o600


def run_cli(*args):
    """Run in a subprocess whose standard output accepts only valid UTF-8."""
    process = subprocess.run(
        [sys.executable, "-m", "firmware_app", *args],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"},
    )
    assert "Traceback" not in process.stderr
    return process


def test_latin_1_names_are_read_and_written(tmp_path):
    (directory := tmp_path / LATIN_1).mkdir()
    for index in range(3):
        jpeg = cv2.imencode(".jpg", draw_frame((draw_sprite(), Box(100, 60, 40, 90))))[1]
        (directory / f"{LATIN_1}{index}.jpg").write_bytes(jpeg.tobytes())
    video = directory / f"{LATIN_1}.mp4"
    box = "--box=100,60,40,90"
    tracked = run_cli("track", directory, box, "--out", f"{LATIN_1}.csv", "--video", video)
    assert "3 of 3 frames" in tracked.stdout
    assert "of 3 frames" in run_cli("track", video, box, "--out", "again.csv").stdout
    bad_suffix = run_cli("track", video, box, "--out", "again.csv", "--video", f"a.{LATIN_1}")
    assert "end the name with .mp4" in bad_suffix.stderr

    for name in ("groundtruth_rect.txt", f"{LATIN_1}.txt"):
        (directory / name).write_text("101,61,40,90\n" * 3)
    scored = run_cli(
        "eval", directory, "--boxes", directory, "--per-sequence", "--plot", f"{LATIN_1}.png"
    )
    assert "The plots are in caf" in scored.stdout

    create_recordings(directory / "recordings")
    assert len(list(directory.glob("recordings/*"))) == 2
    assert redact_source(str(video)).endswith("/caf\\xe9/caf\\xe9.mp4")
