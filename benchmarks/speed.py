"""CPU time of each update beside NanoTrack's, on one thread."""

import itertools
import time
from functools import partial

import cv2
import numpy as np

from benchmarks.peers import PEERS
from firmware_app import Tracker
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.sequences import find_sequences
from firmware_app.geometry import Box
from firmware_app.service.warm_up import warm_up
from firmware_app.simulation.drawing import draw_street
from firmware_app.simulation.world import CameraView, Figure, World
from testing.dataset_paths import SHARED_DIRECTORY
from testing.signs import draw_stop_sign


def time_updates_ms(create_tracker, images, box: Box) -> list[float]:
    tracker = create_tracker()
    frames = iter(images)
    times = []
    tracker.init(next(frames), box)
    for image in frames:
        start_s = time.process_time()
        tracker.update(image)
        times.append(1e3 * (time.process_time() - start_s))
    return times


def time_otb_sequences(create_tracker) -> list[float]:
    return [
        ms
        for sequence in find_sequences([SHARED_DIRECTORY / "data/otb"])
        for ms in time_updates_ms(
            create_tracker,
            (frame.image for frame in itertools.islice(sequence.video, 300)),
            Box(*sequence.ground_truth[0]),
        )
    ]


def time_synthetic_frames(
    create_tracker, size_px: tuple[int, int], side_px: int, seconds: float = 3, black: bool = False
) -> list[float]:
    view = CameraView(size_px, 62)
    height_deg = np.degrees(2 * np.arctan(side_px / 2 / view.focal_px))
    world = World(
        draw_street(),
        [Figure([draw_stop_sign()], height_deg, lambda t: (height_deg * np.sin(t), 0))],
    )
    black_image = np.zeros((*size_px[::-1], 3), np.uint8)
    # Loop a few frames: rendering each 4K frame would flush the CPU cache and distort the timing.
    looped = itertools.cycle([world.render(view, t) for t in (0, 0.04, 0, -0.04)])
    images = (black_image if black and t else next(looped) for t in np.arange(0, seconds, 1 / 30))
    return time_updates_ms(create_tracker, images, world.get_subject_box(view, 0))


def main() -> None:
    warm_up()
    cases = {"OTB, first 300 frames of each": time_otb_sequences} | {
        f"{size[0]}x{size[1]}, {side} px target": partial(
            time_synthetic_frames, size_px=size, side_px=side
        )
        for size, side in (
            ((640, 480), 20),
            ((640, 480), 200),
            ((3840, 2160), 20),
            ((3840, 2160), 600),
        )
    }
    rows = []
    for name, case in cases.items():
        tracker_ms = case(Tracker)
        nanotrack_ms = np.mean(case(PEERS["NanoTrack"]))
        rows.append(
            [
                name,
                f"{np.mean(tracker_ms):.2f}",
                f"{np.percentile(tracker_ms, 99):.2f}",
                f"{nanotrack_ms:.2f}",
                f"1/{nanotrack_ms / np.mean(tracker_ms):.1f}",
            ]
        )
    print(f"OpenCV {cv2.__version__}")
    print(
        format_table(["ms an update", "Mean", "99th percentile", "NanoTrack's mean", "Ratio"], rows)
    )
    black = time_synthetic_frames(Tracker, (640, 480), 80, seconds=600, black=True)
    print(
        f"Ten minutes of black frames: {np.mean(black[:1800]):.2f} ms in the first, "
        f"{np.mean(black[-1800:]):.2f} ms in the last."
    )


if __name__ == "__main__":
    main()
