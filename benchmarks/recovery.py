"""Occludes the target for 30 frames, and measures loss detection and recovery."""

import copy
import multiprocessing
import random
from functools import partial

import click
import cv2
import numpy as np

from benchmarks.fault_injector import cover_boxes
from benchmarks.folds import list_clips, load_detector, load_held_out_parameters
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.scores import HELD_IOU
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box, Image
from testing.dataset_paths import SHARED_DIRECTORY

GAP_FRAMES = 30
LOSS_DEADLINE_FRAMES = 10
RECOVERY_DEADLINE_FRAMES = 30
GAP_COUNT = 8
OCCLUSION_KINDS = ("blacked out", "cut out", "covered", "not hidden")  # the last is the control


def occlude_target(
    kind: str, images: list[Image], ground_truth: np.ndarray, rng: random.Random
) -> list[Image]:
    """Return `images` blacked out, removed, covered or unchanged, according to `kind`."""
    if kind == "not hidden":
        return images
    if kind != "covered":
        return [np.zeros_like(image) for image in images if kind == "blacked out"]
    # These images are never used in fitting.
    paths = sorted((SHARED_DIRECTORY / "data/coco/images/train2017").iterdir())
    occluder = cv2.imread(str(rng.choice(paths)))
    return [cover_boxes(image, occluder, ground_truth) for image in images]


def run_trials(
    fold: str, sequence: AnnotatedSequence, seed: int, use_detector: bool
) -> list[tuple]:
    """Return for each gap: kind, loss reported in time, loss maintained, recovered in time."""
    images = [frame.image for frame in sequence.video]
    rng = random.Random(f"{sequence.name} {seed}")
    ground_truth = sequence.ground_truth
    results = []
    starts = rng.choices(
        range(10, len(images) - GAP_FRAMES - RECOVERY_DEADLINE_FRAMES), k=GAP_COUNT
    )
    detector = load_detector() if use_detector else None
    follower = OfflineFollower(detector, latency_s=0.0, parameters=load_held_out_parameters(fold))
    follower.init(images[0], Box(*ground_truth[0].tolist()))
    for index in range(1, max(starts) + 1):
        gap = slice(index, index + GAP_FRAMES)
        after = range(index + GAP_FRAMES, index + GAP_FRAMES + RECOVERY_DEADLINE_FRAMES)
        for kind in OCCLUSION_KINDS * starts.count(index):
            clone = copy.deepcopy(follower, {id(detector): detector})
            is_tracking = [
                clone.update(image)[0]
                for image in occlude_target(kind, images[gap], ground_truth[gap], rng)
            ]
            updates = ((clone.update(images[i]), Box(*ground_truth[i])) for i in after)
            is_recovered = any(
                ok and box.iou(expected) > HELD_IOU for (ok, box), expected in updates
            )
            early, rest = is_tracking[:LOSS_DEADLINE_FRAMES], is_tracking[LOSS_DEADLINE_FRAMES:]
            results.append((kind, not all(early), not any(rest), is_recovered))
        follower.update(images[index])
    return results


def format_summary(results: list[tuple]) -> str:
    rows = []
    for kind in OCCLUSION_KINDS:
        lost, stayed_lost, recovered = np.mean([r[1:] for r in results if r[0] == kind], axis=0)
        is_occlusion = kind in ("blacked out", "covered")
        during = [f"{lost:.0%}", f"{stayed_lost:.0%}"] if is_occlusion else ["-"] * 2
        rows.append(
            [f"{kind} ({len(results) // len(OCCLUSION_KINDS)})", *during, f"{recovered:.0%}"]
        )
    return format_table(
        ["30 frames", "Lost within 1/3 s", "and stayed lost", "Recovered within 1 s"], rows
    )


@click.command(help=__doc__)
@click.option("--seed", default=100, help="Seed of the gaps. Seeds under 100 were used in tuning.")
@click.option("--no-detector", is_flag=True)
def main(seed: int, no_detector: bool) -> None:
    run_clip = partial(run_trials, seed=seed, use_detector=not no_detector)
    with multiprocessing.Pool() as pool:
        results = pool.starmap(run_clip, list_clips("otb") + list_clips("other"), 1)
    print(format_summary([result for each in results for result in each]))


if __name__ == "__main__":
    main()
