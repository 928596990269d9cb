"""How steadily a simulated zooming head and the live digital head film the lecturer.

The whole pipeline runs on the video, with the detector's latency. The lecturer is selected by box.
The reference boxes are model-labelled: one whole-frame detection a second, in the source video.
"""

import math
import pickle
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import click
import cv2
import numpy as np

from benchmarks.cached_detector import CACHE_DIRECTORY
from benchmarks.folds import load_detector
from benchmarks.framing import can_be_framed, count_reversals
from firmware_app.camera.files import Frame
from firmware_app.evaluation.offline import SBC_DETECTOR_LATENCY_S, InlineDetector
from firmware_app.evaluation.report import format_table
from firmware_app.geometry import Box, Image
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.settings import Settings
from firmware_app.simulation.drawing import draw_street
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec
from firmware_app.simulation.video_scene import VideoScene
from firmware_app.simulation.world import World
from testing.closed_loop import ClosedLoopSimulation
from testing.dataset_paths import SHARED_DIRECTORY
from testing.shots import is_well_framed

FPS = 25
SOURCE_BOX = Box(0, 0, 1280, 720)
_DURATION_S = 490
AUDIENCE_ROW_PX = 400  # a box whose top is below this row is on a student
_SETTLED_S = 1.5
_MIN_ABSENCE_S = 3  # between reference boxes; a shorter gap may be a missed detection
_DIGITAL_SIZE_PX = 640, 360
_SETTINGS: dict[str, dict[str, Any]] = {
    "presenter": {"profile": "presenter"},
    "waist": {"framing": {"shot": "waist"}},
    "default": {},
}


class ViewRecord(NamedTuple):
    """One output frame. Boxes are in pixels of the source video."""

    frame_index: int
    view: Box
    zoom: float
    tracked: Box | None


def iter_images(start_s: float, end_s: float) -> Iterator[Image]:
    capture = cv2.VideoCapture(str(SHARED_DIRECTORY / "data/clips/lecture.mp4"))
    capture.set(cv2.CAP_PROP_POS_FRAMES, round(start_s * FPS))
    for _ in range(round((end_s - start_s) * FPS)):
        yield capture.read()[1]


def _iter_frames(start_s: float, end_s: float) -> Iterator[Frame]:
    return (Frame(image, index / FPS) for index, image in enumerate(iter_images(start_s, end_s)))


def _detect_lecturer(image: Image) -> Box | None:
    detections = load_detector().detect(image, 0.5)
    people = [d for d in detections if d.label == "person" and d.box.y < AUDIENCE_ROW_PX]
    return max(people, key=lambda each: each.score).box if people else None


def load_reference() -> dict[int, Box]:
    """The lecturer's box by frame index, for each whole second in which it is detected."""
    path = CACHE_DIRECTORY / "lecture-reference.pickle"
    if not path.is_file():
        images = enumerate(iter_images(0, _DURATION_S))
        boxes = {index: _detect_lecturer(image) for index, image in images if index % FPS == 0}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps({index: box for index, box in boxes.items() if box}))
    boxes = pickle.loads(path.read_bytes())
    # The lecturer stays at about one distance, so a much shorter box is occluded by the desk.
    height_px = float(np.median([box.h for box in boxes.values()]))
    return {i: b._replace(h=height_px) if b.h < 0.8 * height_px else b for i, b in boxes.items()}


def record_motors(sections: dict[str, Any], start_s: int, end_s: int) -> list[ViewRecord]:
    """A VISCA head with 200 ms of latency, and the view and limits of `followcam demo --video`."""
    scene = VideoScene(_iter_frames(start_s, end_s))
    lens = {"size_px": scene.size_px, "hfov_deg": scene.hfov_deg}
    spec = RigSpec("visca", silent=False, fps=FPS, camera_delay_s=0.18, **lens)
    calibration = SimulationDriver(Rig(replace(spec, fps=30.0), World(draw_street()))).calibrate()
    rig = Rig(spec, scene)
    rig.scene_start_s = math.inf
    first_box = load_reference()[start_s * FPS]
    pan_deg, tilt_deg = scene.max_angles_deg
    limits = {"pan_limits_deg": (-pan_deg, pan_deg), "tilt_limits_deg": (-tilt_deg, tilt_deg)}
    direction_deg = np.clip(scene.to_direction_deg(first_box.centre), -pan_deg, pan_deg)
    rig.mechanics.set_orientation(tuple(direction_deg.tolist()))
    driver = SimulationDriver(rig, GimbalSettings(protocol="visca", port="x", **limits))
    target = {"box": scene.project_box(rig.view, first_box)}
    simulation = ClosedLoopSimulation(
        driver, calibration, load_detector(), target=target, **sections
    )
    image_box = Box(0, 0, *spec.size_px)
    records = []
    for step in simulation.run(end_s - start_s):
        view = step.exposure.view
        frame_index = round((start_s + rig.to_scene_time_s(step.exposure.capture_s)) * FPS)
        view_box = scene.locate_view(view)
        objects = step.decision.tracking.objects
        tracked = objects and objects.box.to_relative(image_box).to_absolute(view_box)
        records.append(ViewRecord(frame_index, view_box, view.zoom, tracked))
    return records


def record_digital(sections: dict[str, Any], start_s: int, end_s: int) -> list[ViewRecord]:
    settings = Settings(
        gimbal={"protocol": "digital"},
        output={"size": _DIGITAL_SIZE_PX},
        target={"box": load_reference()[start_s * FPS]},
        **sections,
    )
    detector = InlineDetector(load_detector(), SBC_DETECTOR_LATENCY_S)
    pipeline = Pipeline(PipelineConfig(settings, SOURCE_BOX.size, detector.labels))
    records = []
    for frame_index, frame in enumerate(_iter_frames(start_s, end_s), start_s * FPS):
        pipeline.target_manager.handle_detections(detector.poll_detections(frame.time_s))
        tracking, _, crop, *_ = pipeline.step(Inputs(frame, frame.time_s))
        detector.submit_request(tracking, frame.time_s)
        pipeline.update_deferred(frame.time_s)
        tracked = tracking.objects and tracking.objects.box
        records.append(ViewRecord(frame_index, crop, SOURCE_BOX.h / crop.h, tracked))
    return records


def _count_box_reversals(boxes: list[Box], views: list[Box]) -> list[int]:
    """The horizontal and the vertical count."""
    centres = np.array([box.centre for box in boxes])
    widths = np.array([view.w for view in views])
    return [count_reversals(centres[:, [axis]], widths) for axis in (0, 1)]


def _measure_return_s(records: list[ViewRecord], frame_index: int) -> float:
    """From the reference box at `frame_index` until the lecturer is tracked inside the view."""
    for record in records:
        box = record.tracked
        is_in_shot = box and box.y < AUDIENCE_ROW_PX and box.compute_overlap(record.view) > 0.5
        if record.frame_index >= frame_index and is_in_shot:
            return (record.frame_index - frame_index) / FPS
    return math.inf


def score_records(records: list[ViewRecord], heights_px: tuple[float, float]) -> dict[str, str]:
    """`heights_px` are those of the narrowest and the widest view. Reversals are per minute."""
    first_index = records[0].frame_index
    views = {record.frame_index: record.view for record in records}
    reference = {i: box for i, box in load_reference().items() if min(views) <= i <= max(views)}
    pairs = [
        (box, views[index])
        for index, box in reference.items()
        if index in views and index >= first_index + _SETTLED_S * FPS
    ]
    framed = [
        is_well_framed(box, view, "waist")
        for box, view in pairs
        if can_be_framed(box, SOURCE_BOX, 16 / 9, heights_px, "waist")
    ]
    minutes = (records[-1].frame_index - first_index) / FPS / 60
    log_zooms = np.log([[record.zoom] for record in records])
    zoom_count = count_reversals(log_zooms, np.ones(len(records)))
    counts = _count_box_reversals(*[list(views.values())] * 2)
    centred_counts = _count_box_reversals(*zip(*pairs, strict=True))
    returns = [b for a, b in pairwise(reference) if b - a > _MIN_ABSENCE_S * FPS]
    pan, tilt = (
        f"{count / minutes:.1f} / {centred_count / minutes:.1f}"
        for count, centred_count in zip(counts, centred_counts, strict=True)
    )
    return {
        "Well framed": f"{np.mean(framed):.1%} of {len(framed)}",
        "Top cut off": str(sum(box.y < view.y for box, view in pairs)),
        "Zoom reversals": f"{zoom_count / minutes:.1f}",
        "Pan / centred": pan,
        "Tilt / centred": tilt,
        "Back in shot, s": ", ".join(f"{_measure_return_s(records, i):.1f}" for i in returns),
    }


_RECORDERS = {"motors": (record_motors, (72, 432)), "digital": (record_digital, (180, 720))}


@click.command(help=__doc__)
@click.argument("actuators", nargs=-1, type=click.Choice(list(_RECORDERS)))
@click.option("--settings", "names", multiple=True, type=click.Choice(list(_SETTINGS)))
@click.option("--start", "start_s", default=0, help="Seconds. The lecturer must be in view.")
@click.option("--end", "end_s", default=_DURATION_S, help="Seconds.")
def main(actuators: tuple[str, ...], names: tuple[str, ...], start_s: int, end_s: int) -> None:
    rows = []
    for actuator in actuators or _RECORDERS:
        record_views, heights_px = _RECORDERS[actuator]
        for name in names or _SETTINGS:
            scores = score_records(record_views(_SETTINGS[name], start_s, end_s), heights_px)
            rows.append([actuator, name, *scores.values()])
    print(format_table(["Head", "Settings", *scores], rows))


if __name__ == "__main__":
    main()
