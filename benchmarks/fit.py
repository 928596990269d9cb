"""Fits the association parameters: for each fold, and for shipping on both.

`collect` runs the follower with each clip's held-out parameters, prints its scores, and caches
its measurements. `solve` fits to the cached rounds in seconds. The measurements depend on the
parameters, so alternate the two a few times.
"""

import dataclasses
import json
import math
import multiprocessing
import pickle
import random
import time
from collections import defaultdict
from functools import partial
from itertools import islice

import click

from benchmarks import scenarios
from benchmarks.cached_detector import CACHE_DIRECTORY, CachedDetector
from benchmarks.conditional_logit import Choices, fit_weights
from benchmarks.folds import (
    CROWD_CLIP_BY_FOLD,
    DATASETS,
    get_parameters_path,
    list_clips,
    load_held_out_parameters,
)
from benchmarks.measurement_recorder import PRIOR_WEIGHTS, MeasurementRecorder
from firmware_app.association.kalman import KalmanState
from firmware_app.association.parameters import SHIPPED_PATH, Parameters, load_parameters
from firmware_app.evaluation.plans import RunVariant, plan_runs
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.runs import TrackerRun, execute_runs
from firmware_app.evaluation.scores import Score
from firmware_app.geometry import Box
from testing.people import load_person_sprites

_SCENARIOS = (
    *scenarios.REPORTED_SCENARIOS,
    scenarios.build_crowd_scenario,
    *[scenarios.build_visitors_scenario] * 4,
)
_EXTRA_ABSENCE_S = 4
# Of each prior. A loose one for the target's weights tracks worse: they also steer the filter, and
# the cached measurements do not show what another choice would have led to.
_PRECISIONS = {"association_weights": 5.0, "target_weights": 100.0}
_RUN_SECONDS = {"crowds": 12, "long": 60, "otb": 8, "other": 8}
# In the others, most motion is a hand-held camera's, which odometry removes.
_MOTION_DATASETS = "crowds", "long"
_MOTION_FIELDS = "velocity_time_constant_s", "speed_sigma", "speed_sigma_ratio", "size_diffusion"


def collect_clip(job: tuple[str, str, int], seed: int, overrides: dict) -> dict:
    """Run one clip or scenario, as it is and with injected faults."""
    dataset, fold, index = job
    rng = random.Random(f"{job} {seed}")
    if dataset == "staged":
        sequence = scenarios.render_scenario(
            _SCENARIOS[index % len(_SCENARIOS)], fold, 100 * seed + index
        )
        variants = [RunVariant()]
    else:
        sequence = list_clips(dataset)[index][1]
        # Run on after each person's exit, while strangers arrive.
        extra_count = round(_EXTRA_ABSENCE_S * sequence.video.fps)
        subjects = [
            each._replace(
                frame_range=range(len(each.ground_truth))[
                    each.frame_range.start : each.frame_range.stop + extra_count
                ]
            )
            for each in sequence.subjects
        ]
        sequence = sequence._replace(subjects=subjects)
        frame_count = round(_RUN_SECONDS[dataset] * sequence.video.fps)
        variants = [
            RunVariant(start, 1, rng.random() < 0.5, False, count)
            for start, count in (
                (0.3 * (seed % 2), frame_count),
                (rng.uniform(0, 0.7), frame_count // 2),
            )
        ]
    detector = CachedDetector(sequence.name)
    start_s = time.process_time()
    parameters = dataclasses.replace(load_held_out_parameters(fold), **overrides)
    runs = []
    for plan_index, plan in enumerate(plan_runs(sequence, variants, sequence.size_px[0])):
        has_faults = plan_index % 2 == 1
        may_lack_detector = dataset == "staged" or (has_faults and dataset != "crowds")
        is_detecting = not may_lack_detector or rng.random() > 0.15
        if has_faults and dataset == "crowds" and (plan_index // 2 + seed) % 2:
            continue
        recorder = MeasurementRecorder(
            sequence, plan, detector if is_detecting else None, parameters
        )
        if has_faults:
            recorder.inject_faults(fold, rng, dataset == "crowds")
        runs.append(TrackerRun(recorder, recorder.plan))
    end = max(run.plan.frames.stop for run in runs)
    subject = sequence.subjects[0]._replace(ground_truth=sequence.ground_truth[:end])
    execute_runs(sequence._replace(video=islice(sequence.video, end), subjects=[subject]), runs)
    detector.save()
    return {
        "dataset": dataset,
        "fold": fold,
        "name": sequence.name,
        "cpu_s": time.process_time() - start_s,
        "runs": [run.tracker.export_measurements() | {"score": run.score} for run in runs],
    }


def _format_scores(clips: list[dict]) -> str:
    scores = defaultdict(lambda: defaultdict(list))
    for clip in clips:
        for run in clip["runs"]:
            name = clip["dataset"] + " with faults" * run["has_faults"]
            scores[name][clip["name"]].append(run["score"])
    rows = []
    for name, by_clip in scores.items():
        mean = Score.from_scores([Score.from_scores(each) for each in by_clip.values()])
        values = (
            mean.held_fraction,
            mean.wrong_fraction,
            mean.auc,
            mean.detector_runs / mean.frame_count,
        )
        rows.append([name, *(f"{value:.3f}" for value in values)])
    return format_table(["Set", "Held", "Wrong", "AUC", "Runs a frame"], rows)


def _compute_motion_loss(paths: list[list[tuple[float, Box]]], parameters: Parameters) -> float:
    """The negative log-likelihood of each box given those before it, under Student's t."""
    loss = 0.0
    sigma = parameters.detection_sigma
    for (time_s, box), *rest in paths:
        state = KalmanState(box, time_s)
        for time_s, box in rest:
            state = state.predict(time_s, parameters)
            x, y, height, spread = state.compute_distances(box, sigma)
            loss += 2 * (x + y + height + spread) + math.log(state.size_variance + sigma**2) / 2
            state = state.update(box, sigma)
    return loss


def fit_motion(paths: list[list[tuple[float, Box]]], parameters: Parameters) -> dict[str, float]:
    """Maximize the likelihood of `paths` by coordinate search."""
    compute_loss = partial(_compute_motion_loss, paths)
    for factor in (1.5, 1.2):
        for name in _MOTION_FIELDS:
            values = [getattr(parameters, name) * factor**power for power in (0, -1, 1)]
            trials = (dataclasses.replace(parameters, **{name: value}) for value in values)
            parameters = min(trials, key=compute_loss)
    return {name: float(f"{getattr(parameters, name):.3g}") for name in _MOTION_FIELDS}


def _merge_choices(clips: list[dict], key: str) -> Choices:
    """Weigh each dataset by the square root of its duration, so that none dominates."""
    by_dataset = defaultdict(list)
    for clip in clips:
        for run in clip["runs"]:
            by_dataset[clip["dataset"], run["has_faults"]].append(run[key])
    parts = []
    for each in map(Choices.concatenate, by_dataset.values()):
        factor = math.sqrt(1000 / (1 + each.group_weights.sum()))
        parts.append(each._replace(group_weights=each.group_weights * factor))
    return Choices.concatenate(parts)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--seed", default=0, help="Selects the starts and the faults, and names the round.")
@click.option("--set", "assignments", multiple=True, help="NAME=VALUE overrides a parameter.")
@click.argument("datasets", nargs=-1)
def collect(seed: int, assignments: tuple[str, ...], datasets: tuple[str, ...]) -> None:
    overrides = {name: float(value) for name, value in (each.split("=") for each in assignments)}
    jobs = [(name, fold, i) for name in DATASETS for i, (fold, _) in enumerate(list_clips(name))]
    jobs += [("staged", fold, index) for index in range(len(_SCENARIOS)) for fold in "ab"]
    jobs = [job for job in jobs if not datasets or job[0] in datasets]
    for clip_name in CROWD_CLIP_BY_FOLD.values():
        load_person_sprites(clip_name)  # before the fork, so that they are shared
    with multiprocessing.get_context("fork").Pool() as pool:
        clips = pool.map(partial(collect_clip, seed=seed, overrides=overrides), jobs, 1)
    for dataset in {clip["dataset"] for clip in clips}:
        selected = [clip for clip in clips if clip["dataset"] == dataset]
        (CACHE_DIRECTORY / f"{dataset}.{seed}.round").write_bytes(pickle.dumps(selected))
    print(_format_scores(clips))


@main.command()
def solve() -> None:
    paths = sorted(CACHE_DIRECTORY.glob("*.round"))
    all_clips = [clip for path in paths for clip in pickle.loads(path.read_bytes())]
    for folds, path in (
        ("a", get_parameters_path("a")),
        ("b", get_parameters_path("b")),
        ("ab", SHIPPED_PATH),
    ):
        clips = [clip for clip in all_clips if clip["fold"] in folds]
        previous = load_parameters(path)
        runs = [
            run for clip in clips for run in clip["runs"] if clip["dataset"] in _MOTION_DATASETS
        ]
        fitted = fit_motion([run["path"] for run in runs if run["path"]][::4], previous) | {
            key: fit_weights(_merge_choices(clips, key), PRIOR_WEIGHTS[key], precision)
            for key, precision in _PRECISIONS.items()
        }
        path.write_text(json.dumps(fitted, indent=1) + "\n")


if __name__ == "__main__":
    main()
