"""Plans the runs on a sequence: subject, start frame, direction and perturbation."""

import random
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box, Floats

# Seeds the shift of the initial box. The published results depend on this exact text.
_SEED_FORMAT = "{} Variant(start={}, step={}, mirrored={}, shifted={}, most_frames={})"


class RunVariant(NamedTuple):
    """A temporal or spatial perturbation of a run, as in OTB's robustness evaluation."""

    start_fraction: float = 0.0  # as a fraction of the frames that a run may start in
    step: int = 1  # negative runs backwards
    mirrored: bool = False
    shifted: bool = False  # offsets the initial box by up to 10% of its size
    max_frames: int | None = None


ONE_PASS = (RunVariant(),)
STARTS = (RunVariant(), RunVariant(mirrored=True), RunVariant(0.25, mirrored=True), RunVariant(0.5))
ROBUST = tuple(
    variant._replace(max_frames=300)
    for variant in (
        RunVariant(0.0, 1, mirrored=True, shifted=True),
        RunVariant(0.25, 1),
        RunVariant(0.5, 1, mirrored=True),
        RunVariant(0.7, 1, shifted=True),
        RunVariant(1.0, -1),
        RunVariant(0.55, -1, mirrored=True),
        RunVariant(0.1, 2),
        RunVariant(0.9, -3, mirrored=True),
    )
)


class RunPlan(NamedTuple):
    """The frames and ground truth of one run on one subject."""

    frames: range
    mirrored: bool
    ground_truth: Floats  # one box for each of `frames`, mirrored if the run is
    initial_box: Box


def plan_runs(
    sequence: AnnotatedSequence, variants: Iterable[RunVariant], width_px: int
) -> list[RunPlan]:
    """Plan one run for each subject and variant, omitting runs of a single frame."""
    plans = []
    for ground_truth, start_frames, frame_range in sequence.subjects:
        for variant in variants:
            start = start_frames[round(variant.start_fraction * (len(start_frames) - 1))]
            end = frame_range.stop if variant.step > 0 else frame_range.start - 1
            frames = range(start, end, variant.step)[: variant.max_frames]
            boxes = ground_truth[np.array(frames)]
            if variant.mirrored:
                boxes[:, 0] = width_px - boxes[:, 0] - boxes[:, 2]
            box = Box(*boxes[0].tolist())
            if variant.shifted:
                rng = random.Random(_SEED_FORMAT.format(sequence.name, *variant))
                box = box.translate_by(*(side * rng.uniform(-0.1, 0.1) for side in box.size))
            if len(frames) > 1:
                plans.append(RunPlan(frames, variant.mirrored, boxes, box))
    return plans
