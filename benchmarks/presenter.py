"""Whom `choose: auto` selects in the lecture, from 20 start times, live and in `film`.

Each start is run on the video as it is, or on a mirrored, cropped or reduced copy, in rotation.
The reference boxes are model-labelled: one whole-frame detection a second.
"""

import math
import multiprocessing
from functools import partial

import click
import cv2

from benchmarks.folds import load_detector
from benchmarks.lecture_motion import AUDIENCE_ROW_PX, FPS, SOURCE_BOX, iter_images, load_reference
from firmware_app.camera.files import Frame
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.offline_cropper import OfflineCropper
from firmware_app.evaluation.report import format_table
from firmware_app.geometry import Box
from firmware_app.settings import Settings

# The region of the source, the scale, and whether it is mirrored.
COPIES = {
    "original": (SOURCE_BOX, 1.0, False),
    "mirrored": (SOURCE_BOX, 0.75, True),
    "cropped": (Box(80, 100, 1200, 590), 0.75, False),
    "reduced": (SOURCE_BOX, 0.5, False),
}
# Every 25 s, so that the lecturer is out of view or at the edge in several.
_STARTS_S = range(5, 490, 25)
_SETTINGS = {"presenter": {"profile": "presenter"}, "default": {"target": {"class": "person"}}}


def run_start(
    start_s: float, duration_s: float, copy: str, profile: str, is_film: bool
) -> tuple[float, float]:
    """Return the time on the audience, and the delay from the lecturer being in view."""
    region, scale, is_mirrored = COPIES[copy]
    bounds = Box(0, 0, round(region.w * scale), round(region.h * scale))
    settings = Settings(**_SETTINGS[profile])
    follower = OfflineCropper(settings, bounds.size, load_detector())
    if not is_film:
        follower = OfflineFollower(load_detector())
        follower.start(settings.target)
    results = []
    for index, image in enumerate(iter_images(start_s, start_s + duration_s)):
        x, y, w, h = region
        image = cv2.resize(image[y : y + h, x : x + w], bounds.size, interpolation=cv2.INTER_AREA)
        image = cv2.flip(image, 1) if is_mirrored else image
        results.append(follower.process_frame(Frame(image, index / FPS)))
    tops_px = [
        each.objects and region.y + each.objects.box.y / scale
        for each in (follower.records if is_film else results)
    ]
    first = round(start_s * FPS)
    visible = [index - first for index in load_reference() if 0 <= index - first < len(tops_px)]
    held = (i for i, top in enumerate(tops_px) if top is not None and top < AUDIENCE_ROW_PX)
    return (
        sum(top is not None and top >= AUDIENCE_ROW_PX for top in tops_px) / FPS,
        max(next(held, math.inf) - visible[0], 0) / FPS if visible else 0.0,
    )


def _run_job(duration_s: float, index: int, is_film: bool) -> list[str]:
    copy, profile = list(COPIES)[index % 4], list(_SETTINGS)[(index // 4 + is_film) % 2]
    start_s = _STARTS_S[index]
    values = run_start(start_s, min(duration_s, 490 - start_s), copy, profile, is_film)
    mode = "film" if is_film else "live"
    return [str(start_s), copy, profile, mode, *(f"{value:.2f}" for value in values)]


@click.command(help=__doc__)
@click.option("--seconds", "duration_s", default=25.0, help="The length of each run.")
def main(duration_s: float) -> None:
    load_reference()  # before the fork
    jobs = [(index, is_film) for index in range(len(_STARTS_S)) for is_film in (False, True)]
    with multiprocessing.get_context("fork").Pool() as pool:
        rows = pool.starmap(partial(_run_job, duration_s), jobs, 1)
    print(format_table(["Start s", "Copy", "Settings", "Mode", "Audience s", "Delay s"], rows))
    audience_s, delays_s = ([float(row[column]) for row in rows] for column in (4, 5))
    print(f"On the audience: {sum(audience_s):.2f} s. Longest delay: {max(delays_s):.2f} s.")


if __name__ == "__main__":
    main()
