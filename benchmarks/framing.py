"""How often a labelled person is well framed, and how often the view reverses."""

import math
import multiprocessing
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import click
import cv2
import numpy as np

from benchmarks.folds import list_clips, load_detector, load_held_out_parameters
from firmware_app.camera.files import Frame
from firmware_app.evaluation.offline_cropper import OfflineCropper
from firmware_app.evaluation.report import format_table
from firmware_app.geometry import Box, Floats, get_image_bounds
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
from testing.shots import SHOT_HEIGHT_RANGES, is_well_framed
from testing.stub_followers import StubFollower

_SETTLED_S = 1.5
_REVERSAL = 0.02
_WALKERS = "David3", "Woman", "Human8", "Basketball", "Couple", "uav_group1", "tld_pedestrian2"


class FramingResult(NamedTuple):
    well_framed_count: int
    frame_count: int
    reversals: int
    centred_reversals: int
    cut_off_count: int  # of the scored frames: those whose view lacks the top centre of the box


def can_be_framed(box: Box, source: Box, aspect_ratio: float, heights_px: tuple, shot: str) -> bool:
    """Whether any view in the source, with a height within `heights_px`, frames `box` well."""
    for ratio in np.linspace(*SHOT_HEIGHT_RANGES[shot], 12)[1:-1].tolist():
        height = box.h / ratio
        view = Box.from_centre(
            (box.centre[0], box.y + 0.4 * height), (aspect_ratio * height, height)
        )
        if heights_px[0] <= height <= heights_px[1] and is_well_framed(
            box, view.clamp_to(source), shot
        ):
            return True
    return False


def count_reversals(centres: Floats, widths: Floats) -> int:
    """Reversals in x and y of more than 2% of the view's width."""
    count = 0
    for positions in centres.T.tolist():
        low = positions[0]
        high = low
        direction = 0
        for position, width in zip(positions, widths.tolist(), strict=True):
            low = min(low, position)
            high = max(high, position)
            threshold = _REVERSAL * width
            new_direction = (position - low > threshold) - (high - position > threshold)
            if new_direction:
                count += new_direction == -direction
                direction = new_direction
                low = position
                high = position
    return count


def score_views(boxes, crops, framed, feasible, times_s) -> FramingResult:
    has_head = [
        crop.contains((box.centre[0], box.y)) for box, crop in zip(boxes, crops, strict=True)
    ]
    boxes = np.array(boxes)
    crops = np.array(crops)
    is_scored = np.array(times_s) >= _SETTLED_S
    is_scored &= np.array(feasible)
    actual, centred = (each[:, :2] + each[:, 2:] / 2 for each in (crops, boxes))
    reversal_counts = (count_reversals(each, crops[:, 2]) for each in (actual, centred))
    return FramingResult(
        int(np.array(framed)[is_scored].sum()),
        int(is_scored.sum()),
        *reversal_counts,
        int((is_scored & ~np.array(has_head)).sum()),
    )


@cache
def _load_sequences() -> dict:
    walkers = (
        each for name in ("otb", "long") for each in list_clips(name) if each[1].name in _WALKERS
    )
    return {sequence.name: (fold, sequence) for fold, sequence in (*list_clips("crowds"), *walkers)}


def _get_segment(name: str, person_index: int) -> tuple[range, list[Box], float]:
    """From the person's first unoccluded frame until their first absence, for at most 40 s."""
    sequence = _load_sequences()[name][1]
    subject = sequence.subjects[person_index]
    fps = sequence.video.fps
    first = subject.start_frames[0]
    absent = np.flatnonzero(np.isnan(subject.ground_truth[first:, 0]))
    frames = range(
        first, min([len(subject.ground_truth), first + round(40 * fps), *(first + absent[:1])])
    )
    return frames, [Box(*subject.ground_truth[index].tolist()) for index in frames], fps


def _score_crops(
    name: str, boxes: list[Box], crops: list[Box], shot: str, min_height_px: float
) -> FramingResult:
    sequence = _load_sequences()[name][1]
    source = Box(0, 0, *sequence.size_px)
    aspect_ratio = crops[0].w / crops[0].h
    heights_px = min_height_px, min(source.h, source.w / aspect_ratio)
    framed = [is_well_framed(box, crop, shot) for box, crop in zip(boxes, crops, strict=True)]
    feasible = [can_be_framed(box, source, aspect_ratio, heights_px, shot) for box in boxes]
    return score_views(boxes, crops, framed, feasible, np.arange(len(boxes)) / sequence.video.fps)


def evaluate_digital(name: str, person_index: int, shot: str) -> FramingResult:
    """Causal, with ground-truth boxes. `max_enlargement` is raised, as most people are small."""
    _, boxes, fps = _get_segment(name, person_index)
    output = {"size": (640, 360), "max_enlargement": 16}
    settings = Settings(gimbal={"protocol": "digital"}, framing={"shot": shot}, output=output)
    pipeline = Pipeline(PipelineConfig(settings, _load_sequences()[name][1].size_px))
    crops = []
    follower = StubFollower()
    pipeline.target_manager = follower
    for index, follower.box in enumerate(boxes):
        crops.append(pipeline.step(Inputs(Frame(None, index / fps), index / fps)).crop)
    return _score_crops(name, boxes, crops, shot, 360 / 16)


@cache
def _load_images(name: str) -> list:
    return [frame.image for frame in _load_sequences()[name][1].video]


def evaluate_offline(name: str, person_index: int, shot: str) -> FramingResult:
    """As `followcam film --box --shot`, with the other fold's parameters."""
    frames, boxes, fps = _get_segment(name, person_index)
    fold, sequence = _load_sequences()[name]
    settings = Settings(target={"box": boxes[0]}, framing={"shot": shot})
    cropper = OfflineCropper(
        settings, sequence.size_px, load_detector(), load_held_out_parameters(fold)
    )
    for step, index in enumerate(frames):
        cropper.process_frame(Frame(_load_images(name)[index], step / fps))
    return _score_crops(name, boxes, cropper.compute_crops(), shot, cropper.size_px[1] / 2)


@cache
def _calibrate_rig(spec: RigSpec):
    return SimulationDriver(Rig(spec, World(draw_street()))).calibrate()


def evaluate_motors(name: str, person_index: int, shot: str) -> FramingResult:
    """A simulated VISCA gimbal with 200 ms of delay views the video. It starts wide, centred."""
    frames, boxes, fps = _get_segment(name, person_index)
    images = _load_images(name)
    scale = min(960 / images[0].shape[1], 1)
    small = (cv2.resize(images[index], None, fx=scale, fy=scale) for index in frames)
    scene = VideoScene(Frame(image, step / fps) for step, image in enumerate(small))
    boxes = [Box(*(scale * value for value in box)) for box in boxes]
    lens = {"size_px": scene.size_px, "hfov_deg": scene.hfov_deg}
    spec = RigSpec("visca", silent=False, fps=fps, camera_delay_s=0.18, **lens)
    rig = Rig(spec, scene)
    follower = StubFollower()
    rig.scene_start_s = math.inf
    rig.mechanics.set_orientation(scene.to_direction_deg(boxes[0].centre))
    driver = SimulationDriver(rig, GimbalSettings(protocol="visca", port="x"))
    simulation = ClosedLoopSimulation(
        driver, _calibrate_rig(replace(spec, fps=30.0)), target={}, framing={"shot": shot}
    )
    simulation.pipeline.target_manager = follower
    render_exposure = rig.render_exposure
    rows = []
    source = get_image_bounds(images[0]).scale_by(scale)._replace(x=0, y=0)
    image_box = Box(0, 0, *spec.size_px)

    def render_and_record(exposure):
        time_s = rig.to_scene_time_s(exposure.capture_s)
        view = exposure.view
        true_box = boxes[min(math.ceil(time_s * fps - 1e-6), len(boxes) - 1)]
        follower.box = scene.project_box(view, true_box)
        view_box = image_box.to_relative(follower.box).to_absolute(true_box)  # in video pixels
        feasible = can_be_framed(
            true_box, source, image_box.w / image_box.h, scene.heights_px, shot
        )
        rows.append(
            (true_box, view_box, is_well_framed(follower.box, image_box, shot), feasible, time_s)
        )
        return render_exposure(exposure)

    rig.render_exposure = render_and_record
    for _ in simulation.run(len(boxes) / fps):
        pass
    return score_views(*zip(*rows, strict=True))


_EVALUATORS = {
    "digital": (evaluate_digital, None),
    "motors": (evaluate_motors, ("ADL-Rundle-6", "PETS09-S2L1")),
    "film": (evaluate_offline, ("ADL-Rundle-6",)),
}


@click.command(help=__doc__)
@click.argument("actuators", nargs=-1, type=click.Choice(list(_EVALUATORS)))
def main(actuators: tuple[str, ...]) -> None:
    rows = []
    for actuator in actuators or _EVALUATORS:
        run, names = _EVALUATORS[actuator]
        groups = {name: [name] for name in names or ("ADL-Rundle-6", "PETS09-S2L1")}
        for group, members in (groups if names else groups | {"7 walkers": _WALKERS}).items():
            people = [(n, i) for n in members for i in range(len(_load_sequences()[n][1].subjects))]
            if names:
                _load_images(group)  # before the fork, so that they are shared
            with multiprocessing.Pool() as pool:
                for shot in SHOT_HEIGHT_RANGES:
                    results = pool.starmap(run, [(*each, shot) for each in people], 1)
                    framed_count, count, actual, centred, cut_off_count = np.sum(
                        results, axis=0
                    ).tolist()
                    cells = f"{framed_count / count:.1%}", str(count), f"{actual} / {centred}"
                    rows.append([actuator, group, shot, *cells, str(cut_off_count)])
            _load_images.cache_clear()
    print(
        format_table(
            [
                "Head",
                "Video",
                "Shot",
                "Well framed",
                "Frames",
                "Reversals / centred",
                "Head cut off",
            ],
            rows,
        )
    )


if __name__ == "__main__":
    main()
