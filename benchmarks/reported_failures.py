"""Measures how often synthetic reproductions of user-reported failures end on the subject."""

import multiprocessing

import click
import numpy as np

from benchmarks.folds import CROWD_CLIP_BY_FOLD
from benchmarks.retention import create_held_out_follower
from benchmarks.scenarios import REPORTED_SCENARIOS, render_scenario
from firmware_app.evaluation.plans import ONE_PASS, plan_runs
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.runs import TrackerLike, TrackerRun, execute_runs
from firmware_app.evaluation.scores import HELD_IOU
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box
from testing.people import load_person_sprites


def ends_on_subject(tracker: TrackerLike, sequence: AnnotatedSequence) -> bool:
    run = TrackerRun(tracker, plan_runs(sequence, ONE_PASS, sequence.size_px[0])[0])
    execute_runs(sequence, [run])
    is_tracking, *box = run.rows[-1]
    return bool(is_tracking) and Box(*box).iou(Box(*sequence.ground_truth[-1])) > HELD_IOU


def _run_scenario(build_scenario, seed: int) -> bool:
    fold = "ab"[seed % 2]
    return ends_on_subject(
        create_held_out_follower(fold), render_scenario(build_scenario, fold, seed)
    )


@click.command(help=__doc__)
@click.option("--seed", default=10_000, help="The first seed. Lower seeds were used in tuning.")
@click.option("--runs", "run_count", default=40, help="Runs of each scenario.")
def main(seed: int, run_count: int) -> None:
    for clip in CROWD_CLIP_BY_FOLD.values():
        load_person_sprites(clip)  # before the fork, so that they are shared
    rows = []
    with multiprocessing.Pool() as pool:
        for build_scenario in REPORTED_SCENARIOS:
            jobs = [(build_scenario, seed + index) for index in range(run_count)]
            successes = pool.starmap(_run_scenario, jobs, 1)
            rows.append([build_scenario.__doc__.rstrip("."), f"{np.mean(successes):.0%}"])
    print(format_table([f"{run_count} runs of each", "Ends on the subject"], rows))


if __name__ == "__main__":
    main()
