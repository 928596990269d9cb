"""Plans the crops of one scene from its tracking results, with all of its frames available."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

import numpy as np

from firmware_app.association.target_tracker import State
from firmware_app.control.digital import DigitalActuator
from firmware_app.framing.crop_path import CropGoal, CropLimits, solve_crops
from firmware_app.framing.height_estimator import is_full_body
from firmware_app.framing.l1_path import KNOT_INTERVAL_S
from firmware_app.framing.results import TrackedObjects
from firmware_app.framing.settings import FramingSettings
from firmware_app.framing.shot_planner import ShotPlanner
from firmware_app.geometry import Box, Floats

_MAX_INTERPOLATED_GAP_S = 4.0
_MEDIAN_WINDOW_S = 1.0  # an outlier box that lasts for under half of this never moves the crop
_MIN_INLIER_IOU = 0.4  # with the running median
_SETTLED_KNOT_COUNT = round(30.0 / KNOT_INTERVAL_S)  # after which a size estimate has converged
_MAX_SIZE_RATIO = 1.05  # between two size estimates that count as agreeing
_TRANSITION_KNOT_COUNT = round(1.6 / KNOT_INTERVAL_S)  # for a move to or from a preset
_EXTENSION_KNOT_COUNT = round(15.0 / KNOT_INTERVAL_S)
_MIN_PRESET_KNOT_COUNT = round(5.0 / KNOT_INTERVAL_S)  # including both transitions


class FrameRecord(NamedTuple):
    """The tracking result of one frame."""

    time_s: float
    state: State
    objects: TrackedObjects | None
    subject_id: int


class _Knot(NamedTuple):
    """The tracking result at one knot of the path."""

    record: FrameRecord  # with median-filtered boxes
    extent: Box | None  # the union of the subject's inlier boxes within half a knot interval
    track_start_index: int  # of the first record of this continuous track or gap


def fill_gaps(records: Sequence[FrameRecord]) -> list[FrameRecord]:
    """Interpolate linearly over each short loss of one subject."""
    filled = list(records)
    tracked = [(index, each, each.objects) for index, each in enumerate(records) if each.objects]
    for (start_index, start, before), (end_index, end, after) in pairwise(tracked):
        gap_s = end.time_s - start.time_s
        if start.subject_id != end.subject_id or gap_s >= _MAX_INTERPOLATED_GAP_S:
            continue
        for index in range(start_index + 1, end_index):
            time_s = records[index].time_s
            fraction = (time_s - start.time_s) / gap_s
            objects = before._replace(
                box=before.box.interpolate_to(after.box, fraction),
                body=before.body.interpolate_to(after.body, fraction),
            )
            filled[index] = start._replace(time_s=time_s, objects=objects)
    return filled


def compute_crops(
    records: Sequence[FrameRecord],
    planner: ShotPlanner,
    actuator: DigitalActuator,
    framing: FramingSettings,
) -> list[Box]:
    """One crop for each of a scene's `records`. `planner` and `actuator` must be unused."""
    records = fill_gaps(records)
    image = Box(0, 0, *actuator.lens[:2])
    view = actuator.view
    limits = CropLimits(
        image, view.w / view.h, actuator.crop.min_height_px, actuator.crop.max_height_px
    )
    times_s = np.array([record.time_s for record in records])
    knots = _extend_final_loss(list(_sample_knots(records, times_s)))
    goals = _plan_goals(knots, planner, actuator)
    backward_planner = ShotPlanner(framing, planner.zone_map, actuator)
    goals = _smooth_shot_sizes(knots, goals, backward_planner, image)
    goals = _insert_transitions(_skip_final_hold(_drop_brief_presets(goals)))
    crops: list[Box] = []
    for start, stop in pairwise([0, *_find_subject_cuts(knots, goals, actuator), len(goals)]):
        stop_index = knots[stop].track_start_index if stop < len(knots) else len(records)
        offsets_s = times_s[len(crops) : stop_index] - knots[start].record.time_s
        crops += solve_crops(goals[start:stop], offsets_s, limits, framing)
    return crops


def _sample_knots(records: Sequence[FrameRecord], times_s: Floats) -> Iterator[_Knot]:
    """Resample `records` at the knot interval, without jitter and brief outliers."""
    knot_count = math.ceil((times_s[-1] - times_s[0]) / KNOT_INTERVAL_S) + 1
    knot_times_s = times_s[0] + KNOT_INTERVAL_S * np.arange(knot_count)
    nearest_indices = np.searchsorted((times_s[:-1] + times_s[1:]) / 2, knot_times_s)
    frame_interval_s = float(np.median(np.diff(times_s))) if len(records) > 1 else math.inf
    median_radius = round(_MEDIAN_WINDOW_S / 2 / frame_interval_s)
    extent_radius = round(KNOT_INTERVAL_S / 2 / frame_interval_s)
    track_ranges: list[tuple[int, int]] = []  # per frame: its continuous track's first and last
    for _, group in groupby(records, lambda record: record.objects and record.subject_id):
        length = sum(1 for _ in group)
        track_ranges += [(len(track_ranges), len(track_ranges) + length - 1)] * length

    def list_neighbours(index: int, radius: int) -> list[TrackedObjects]:
        indices = np.clip(np.arange(index - radius, index + radius + 1), *track_ranges[index])
        return [objects for each in indices.tolist() if (objects := records[each].objects)]

    for time_s, index in zip(knot_times_s.tolist(), nearest_indices.tolist(), strict=True):
        record = records[index]._replace(time_s=time_s)
        if record.objects is None:
            yield _Knot(record, None, track_ranges[index][0])
            continue
        window = list_neighbours(index, median_radius)
        box = _compute_median_box([each.box for each in window])
        body = _compute_median_box([each.body for each in window])
        nearby = (each.box for each in list_neighbours(index, extent_radius))
        inliers = [each for each in nearby if each.iou(box) > _MIN_INLIER_IOU]
        objects = record.objects._replace(box=box, body=body)
        extent = reduce(Box.union, inliers or [box])
        yield _Knot(record._replace(objects=objects), extent, track_ranges[index][0])


def _extend_final_loss(knots: list[_Knot]) -> list[_Knot]:
    """Continue a loss past the end of the scene, so that it counts as a long one."""
    last = knots[-1]
    if last.extent is not None or all(knot.extent is None for knot in knots):
        return knots
    times_s = last.record.time_s + np.arange(1, _EXTENSION_KNOT_COUNT) * KNOT_INTERVAL_S
    return knots + [last._replace(record=last.record._replace(time_s=t)) for t in times_s.tolist()]


def _compute_median_box(boxes: Sequence[Box]) -> Box:
    """The median of the top centre and the size. A centred window has no lag at constant speed."""
    centre_x, y, w, h = np.median([(x + w / 2, y, w, h) for x, y, w, h in boxes], axis=0).tolist()
    return Box(centre_x - w / 2, y, w, h)


def _plan_goals(
    knots: Sequence[_Knot], planner: ShotPlanner, actuator: DigitalActuator
) -> list[CropGoal]:
    """The live head's goal at each knot. One in a fixed zone has both a shot and a preset."""
    goals = []
    modes = actuator.modes
    has_had_shot = False
    for (time_s, state, objects, subject_id), extent, _ in knots:
        setpoint = planner.plan_setpoint(state, objects, subject_id, time_s, 1.0)
        modes.update_setpoint(setpoint)
        modes.update_mode(time_s)
        has_had_shot |= setpoint.shot is not None
        preset_crop = None
        if preset := modes.goal if has_had_shot else setpoint.idle_preset:
            actuator.restore_view(preset)
            preset_crop = actuator.crop.box
        if setpoint.shot and objects and extent and objects.box == objects.body:
            # A group shot is centred on the group, which the subject and its mirror image span.
            offset_px = 2 * (setpoint.shot.point_px[0] - objects.body.centre[0])
            extent = extent.union(extent.translate_by(offset_px, 0))
        goals.append(CropGoal(setpoint.shot, extent, preset_crop))
    return goals


def _smooth_shot_sizes(
    knots: Sequence[_Knot], goals: Sequence[CropGoal], backward_planner: ShotPlanner, image: Box
) -> list[CropGoal]:
    """A two-filter smoother: the composer's causal size estimate, and the same in reverse time.

    Each is weighted by its sample count, which removes its initial transient and cancels its lag.
    Where they disagree on a full body, the larger has mistaken a receding person for an occluded
    one, so the smaller is used.
    """
    smoothed = list(goals)
    tracked_indices = (index for index, goal in enumerate(goals) if goal.shot)
    for _, group in groupby(tracked_indices, lambda index: knots[index].record.subject_id):
        indices = list(group)
        for backward_count, index in enumerate(reversed(indices), 1):
            time_s, state, objects, subject_id = knots[index].record
            backward = backward_planner.plan_setpoint(state, objects, subject_id, -time_s, 1.0).shot
            shot = goals[index].shot
            if not (shot and shot.height_px and backward and backward.height_px):
                continue
            counts = np.minimum(
                [backward_count, len(indices) + 1 - backward_count], _SETTLED_KNOT_COUNT
            )
            fraction = float(counts[0] / counts.sum())
            # Unlike `height_px`, these do not depend on whether a companion has joined the shot.
            low_px, high_px = sorted((shot.top_offset_px, backward.top_offset_px))
            if objects and high_px > _MAX_SIZE_RATIO * low_px and is_full_body(objects.body, image):
                fraction = float(backward.top_offset_px == low_px)
            shift_px = fraction * (backward.top_offset_px - shot.top_offset_px)
            shot = shot._replace(
                point_px=(shot.point_px[0], shot.point_px[1] + shift_px),
                top_offset_px=shot.top_offset_px + shift_px,
                height_px=shot.height_px + fraction * (backward.height_px - shot.height_px),
            )
            smoothed[index] = goals[index]._replace(shot=shot)
    return smoothed


def _drop_brief_presets(goals: Sequence[CropGoal]) -> list[CropGoal]:
    """Ignore each visit to a preset that is too short for a move there and back."""
    kept: list[CropGoal] = []
    for _, group in groupby(goals, lambda goal: goal.preset_crop):
        run = list(group)
        is_brief = len(run) < min(_MIN_PRESET_KNOT_COUNT, len(goals))
        kept += [goal._replace(preset_crop=None) for goal in run] if is_brief else run
    return kept


def _skip_final_hold(goals: Sequence[CropGoal]) -> list[CropGoal]:
    """Start for the preset as soon as a subject is lost for good. A held crop would lose them."""
    hold_count = sum(1 for _ in takewhile(lambda goal: goal.shot is None, reversed(goals)))
    if hold_count == len(goals):
        return list(goals)
    return [*goals[: len(goals) - hold_count], *[goals[-1]] * hold_count]


def _insert_transitions(goals: Sequence[CropGoal]) -> list[CropGoal]:
    """Free the crop at both ends of a preset's run and before a shot. Other gaps become holds."""
    runs = [
        list(group)
        for _, group in groupby(goals, lambda goal: goal.preset_crop or goal.shot is not None)
    ]
    result: list[CropGoal] = []
    for run, next_run in pairwise([*runs, []]):
        preset_crop = run[0].preset_crop
        if run[0].shot and not preset_crop:
            result += run
            continue
        has_entry = bool(result and preset_crop)
        has_exit = bool(next_run and not next_run[0].preset_crop)
        first_index = _TRANSITION_KNOT_COUNT if has_entry else 0
        stop_index = len(run) - _TRANSITION_KNOT_COUNT * has_exit
        result += [
            CropGoal(preset_crop=preset_crop, is_holding=not preset_crop)
            if first_index <= index < stop_index
            else CropGoal(subject=goal.subject, is_transition=preset_crop is not None)
            for index, goal in enumerate(run)
        ]
    return result


def _find_subject_cuts(
    knots: Sequence[_Knot], goals: Sequence[CropGoal], actuator: DigitalActuator
) -> Iterator[int]:
    """The knots at which a new subject is outside the previous shot. A pan would show the gap."""
    active = [(index, goal) for index, goal in enumerate(goals) if goal.shot or goal.preset_crop]
    for (previous_index, previous), (index, goal) in pairwise(active):
        is_new = knots[index].record.subject_id != knots[previous_index].record.subject_id
        if is_new and previous.shot and goal.shot and goal.subject:
            actuator.crop.cut_to_shot(previous.shot)
            crop = actuator.crop.box
            if abs(goal.subject.centre[0] - crop.centre[0]) > crop.w / 2:
                yield index
