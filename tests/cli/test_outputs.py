"""An output never destroys another file, and a terminated command leaves nothing behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from firmware_app.media.video_writer import open_video_writer
from testing.daemon_harness import wait_until

BOX = "--box 8,8,30,30"


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def input_files():
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    Path("frames").mkdir()
    for index in range(3):
        cv2.imwrite(f"frames/{index}.png", image)
    Path("frames/groundtruth_rect.txt").write_text("9,9,30,30\n" * 3)
    for name in ("talk.mp4", "speaker.mp4"):
        with open_video_writer(Path(name), 25) as add_frame:
            add_frame(image, 0.0)
    os.link("talk.mp4", "hard-link.mp4")
    os.symlink("frames/groundtruth_rect.txt", "link.mp4")


@pytest.mark.parametrize(
    "command",
    [
        f"track talk.mp4 {BOX} --out speaker.mp4",
        f"track frames {BOX} --out frames/1.png",
        f"track frames {BOX} --out frames/groundtruth_rect.txt",
        f"track talk.mp4 {BOX} --out a.csv --video hard-link.mp4",
        f"film talk.mp4 {BOX} --out a.mp4 --csv speaker.mp4",
        f"film talk.mp4 {BOX} --out link.mp4",
        "eval frames --plot frames/1.png",
        "eval frames --plot talk.mp4",
    ],
)
def test_output_never_replaces_an_input_or_another_file_type(followcam, command):
    expected = read_files()
    assert "would be overwritten" in followcam(*command.split()).output
    assert read_files() == expected


@pytest.mark.parametrize(
    "command", [f"track frames {BOX} --out a.txt --video speaker.mp4", "eval frames --plot a.svg"]
)
def test_previous_output_is_replaced(followcam, command):
    for _ in range(2):
        assert followcam(*command.split()).exit_code == 0


@pytest.mark.parametrize(
    ("signal_number", "command"),
    [
        (signal.SIGTERM, f"track frames {BOX} --no-detector --out a.csv --video a.mp4"),
        (signal.SIGHUP, f"film frames {BOX} --csv a.csv --out a.mp4"),
    ],
)
def test_terminated_command_leaves_no_file(signal_number, command):
    script = (
        "import time; from firmware_app.evaluation.offline import OfflineFollower as F\n"
        "F.process_frame = lambda *_: (open('started', 'w').close(), time.sleep(100))\n"
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        "from firmware_app.cli.main import main; main()"
    )
    expected = read_files() | {Path("started"): b""}
    with subprocess.Popen([sys.executable, "-c", script, *command.split()]) as process:
        wait_until(lambda: Path("started").exists() or process.poll(), 120)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    assert read_files() == expected
