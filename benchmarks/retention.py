"""Cross-validates held fraction, wrong fraction, AUC and CPU time on real video."""

import json
import multiprocessing
from functools import partial
from itertools import pairwise
from pathlib import Path

import click
import numpy as np

from benchmarks.folds import list_clips, load_detector, load_held_out_parameters
from benchmarks.peers import PEERS
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.plans import STARTS, plan_runs
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.runs import TrackerRun, execute_runs
from firmware_app.evaluation.scores import HELD_IOU, Score, compute_ious
from firmware_app.tracking.tracker import Tracker

BASELINES_PATH = Path(__file__).with_name("baselines.json")


def create_held_out_follower(fold: str) -> OfflineFollower:
    return OfflineFollower(load_detector(), parameters=load_held_out_parameters(fold))


class _RecordingFollower(OfflineFollower):
    def __init__(self, fold: str) -> None:
        super().__init__(load_detector(), parameters=load_held_out_parameters(fold))
        self.confidences = []

    def process_frame(self, frame):
        result = super().process_frame(frame)
        self.confidences.append(result.confidence)
        return result


def _score_clip(name: str, index: int, peers: bool) -> tuple[dict[str, Score], np.ndarray]:
    """Return each tracker's score, and followcam's confidence and IoU in every frame."""
    fold, sequence = list_clips(name)[index]
    factories = {"followcam": partial(_RecordingFollower, fold)}
    if peers:
        factories |= {"the tracker alone": Tracker, "NanoTrack": PEERS["NanoTrack"]}
    plans = plan_runs(sequence, STARTS, sequence.size_px[0])
    runs = {key: [TrackerRun(create(), p) for p in plans] for key, create in factories.items()}
    execute_runs(sequence, [run for each in runs.values() for run in each])
    frames = [
        (run.tracker.confidences, compute_ious(np.array(run.rows)[:, 1:], run.plan.ground_truth))
        for run in runs["followcam"]
    ]
    scores = {key: Score.from_scores([run.score for run in each]) for key, each in runs.items()}
    return scores, np.hstack(frames)


def _format_calibration(confidences: np.ndarray, ious: np.ndarray) -> str:
    """The fraction of frames in each range of confidence whose box is on the subject."""
    cells = []
    for low, high in pairwise((0.1, 0.33, 0.6, 0.8, 0.95, 1.0)):
        is_held = ious[(confidences > low) & (confidences <= high)] > HELD_IOU
        cells.append(f"{low} to {high}: {is_held.mean():.3f} of {len(is_held)}")
    return "; ".join(cells)


def extract_metrics(score: Score) -> dict[str, float]:
    """Return the rounded metrics under the keys of baselines.json."""
    metrics = {"held": score.held_fraction, "wrong": score.wrong_fraction, "auc": score.auc}
    return {name: round(value, 3) for name, value in metrics.items()}


def _format_cells(scores: list[Score]) -> list[str]:
    mean = Score.from_scores(scores)
    return [*(f"{value:.3f}" for value in extract_metrics(mean).values()), f"{mean.cpu_ms:.2f}"]


@click.command(help=__doc__)
@click.argument("datasets", nargs=-1)
@click.option("--peers/--no-peers", default=True)
@click.option("--save", is_flag=True, help="Write each clip's metrics to baselines.json.")
def main(datasets: tuple[str, ...], peers: bool, save: bool) -> None:
    datasets = datasets or ("crowds", "long", "otb")
    rows = []
    jobs = [(name, index) for name in datasets for index in range(len(list_clips(name)))]
    with multiprocessing.Pool() as pool:
        results = dict(
            zip(jobs, pool.starmap(partial(_score_clip, peers=peers), jobs, 1), strict=True)
        )
    baselines = json.loads(BASELINES_PATH.read_text())
    for name in datasets:
        scored = [(*clip, results[name, index][0]) for index, clip in enumerate(list_clips(name))]
        frames = np.hstack([results[name, index][1] for index in range(len(scored))])
        print(f"Right, by confidence, in {name}: {_format_calibration(*frames)}")
        baselines |= {clip.name: extract_metrics(scores["followcam"]) for _, clip, scores in scored}
        for tracker_name in scored[0][2]:
            rows.append(
                [
                    name,
                    tracker_name,
                    *_format_cells([scores[tracker_name] for *_, scores in scored]),
                ]
            )
        for fold in "ab":
            fold_scores = [scores["followcam"] for each, _, scores in scored if each == fold]
            rows.append([name, f"followcam, fold {fold}", *_format_cells(fold_scores)])
    print(format_table(["Set", "Tracker", "Held", "Wrong", "AUC", "CPU ms"], rows))
    if save:
        lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in baselines.items())
        BASELINES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
