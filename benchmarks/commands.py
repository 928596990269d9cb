"""Times each command as users call it, on a small input and a large one, with warm caches."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click
import cv2

from firmware_app.camera.files import VideoReader, list_image_paths
from firmware_app.evaluation.report import format_table
from firmware_app.media.video_writer import open_video_writer
from firmware_app.simulation.rig import RigSpec
from testing.daemon_harness import DaemonHarness
from testing.dataset_paths import SHARED_DIRECTORY

_INDOOR_CLIP = SHARED_DIRECTORY / "data/clips/one-by-one-person-detection.mp4"
Case = tuple[str, str, list]  # the command, a description of its input, and its arguments


def measure_cost(directory: Path, command: str, arguments: list) -> list[str]:
    """Return wall seconds and peak MB from GNU time. A direct child would inherit our peak RSS."""
    argv = [sys.executable, "-m", "firmware_app", *command.split(), *arguments]
    timed = ["/usr/bin/time", "--output=cost", "--format=%e %M", *argv]
    subprocess.run(timed, cwd=directory, check=True, capture_output=True)
    seconds, peak_kb = (directory / "cost").read_text().split()
    return [seconds, f"{int(peak_kb) * 1.024e-3:.0f}"]


def write_resized_clip(path: Path, size_px: tuple[int, int], frame_count: int) -> Path:
    video = VideoReader(SHARED_DIRECTORY / "data/clips/ADL-Rundle-6/video.mp4")
    with open_video_writer(path, 30) as write_frame:
        for image, time_s in itertools.islice(video, frame_count):
            write_frame(cv2.resize(image, size_px), time_s)
    return path


def generate_file_cases(directory: Path) -> Iterator[Case]:
    person = ["--class", "person", "--out", "o.csv"]
    image_directory = SHARED_DIRECTORY / "data/coco/images/val2017"
    small = write_resized_clip(directory / "s.mp4", (320, 180), 30)
    yield "track", "30 frames of 320x180", [small, *person]
    indoor_description = f"{VideoReader(_INDOOR_CLIP).frame_count} frames of 768x432"
    yield "track", indoor_description, [_INDOOR_CLIP, *person]
    large = write_resized_clip(directory / "l.mp4", (3840, 2160), 300)
    yield "track", "300 frames of 4K", [large, *person]
    yield "track", "the same, with `--video`", [large, *person, "--video", "o.mp4"]
    yield "film", indoor_description, [_INDOOR_CLIP, "--out", "o.mp4"]
    yield "film", "300 frames of 4K", [large, "--out", "o.mp4"]
    yield "detect", "1 image", list_image_paths(image_directory)[:1]
    yield "detect", "128 images", list_image_paths(image_directory)
    cv2.imwrite(
        str(directory / "8k.jpg"), cv2.resize(next(iter(VideoReader(large))).image, (8192, 4320))
    )
    yield "detect", "1 image of 8192x4320", ["8k.jpg"]
    yield "eval", "1 sequence", [SHARED_DIRECTORY / "data/otb/Crossing"]
    yield "eval", "32 sequences", [SHARED_DIRECTORY / "data/otb"]
    os.environ["FOLLOWCAM_MODELS"] = str(directory / "models")
    yield "model build", "yolov4-tiny", ["--from", SHARED_DIRECTORY / "models"]
    quantized = ["--from", SHARED_DIRECTORY / "models", "--images", image_directory]
    yield "model build", "the same, on 128 images", quantized


def generate_daemon_cases(directory: Path) -> Iterator[Case]:
    for seconds in (2, 60):
        (run_directory := directory / str(seconds)).mkdir()
        with contextlib.closing(
            DaemonHarness(run_directory, spec=RigSpec(), record={"run_log": True})
        ) as harness:
            harness.start().wait_for_state("tracking")
            time.sleep(seconds)
            if seconds == 2:
                yield "ctl status", "", ["-c", harness.config]
                yield "ctl snapshot", "640x480", ["-c", harness.config]
            harness.process.terminate()
            harness.process.wait()
            if seconds == 2:
                yield "stop", "Pelco-D", ["-c", harness.config]
                yield "doctor", "MJPEG and Pelco-D", ["-c", harness.config]
        yield (
            "replay",
            f"{seconds} s of 640x480",
            list(run_directory.glob("state/recordings/*.run")),
        )


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = [
            [f"`{command}`", description, *measure_cost(directory, command, arguments)]
            for generate_cases in (generate_daemon_cases, generate_file_cases)
            for command, description, arguments in generate_cases(directory)
        ]
    print(format_table(["Command", "Input", "Seconds", "Peak MB"], rows))


if __name__ == "__main__":
    main()
