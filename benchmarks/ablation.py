"""Scores the follower with each trigger or component disabled, and counts runs by trigger.

It uses cached detections and short runs, and does not refit the parameters.
"""

import contextlib
import multiprocessing
from collections import Counter
from functools import partial
from itertools import islice
from unittest.mock import patch

import click

from benchmarks.cached_detector import CachedDetector
from benchmarks.folds import list_clips, load_held_out_parameters
from firmware_app.association.gallery import Gallery
from firmware_app.association.scheduler import DetectionScheduler
from firmware_app.association.target_tracker import TargetTracker
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.plans import RunVariant, plan_runs
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.runs import TrackerRun, execute_runs
from firmware_app.evaluation.scores import Score

_RUN_SECONDS = {"crowds": 6, "long": 12}
_TRIGGERS = "apce", "appearance", "confidence", "proximity", "scale", "gallery"
_list_triggers = DetectionScheduler.list_triggers


def _omit_trigger(name: str) -> tuple:
    def list_other_triggers(*arguments):
        return (each for each in _list_triggers(*arguments) if each[0] != name)

    return DetectionScheduler, "list_triggers", list_other_triggers


_ABLATIONS = {  # the arguments of `patch.object` that disable each
    "nothing": None,
    **{name: _omit_trigger(name) for name in _TRIGGERS},
    "re-identification": (DetectionScheduler, "create_query", lambda *_: None),
    "re-detection": (TargetTracker, "_redetect", lambda *_: None),
    "background": (Gallery, "compare_background", lambda *_: 0.0),
}


class _CountingDetector(CachedDetector):
    def __init__(self, clip_name: str) -> None:
        super().__init__(clip_name)
        self.run_counts = Counter()

    def process_request(self, request):
        self.run_counts[request.trigger] += 1
        return super().process_request(request)


def _score_clip(names: list[str], dataset: str, index: int) -> dict[str, tuple[Score, Counter]]:
    fold, sequence = list_clips(dataset)[index]
    variant = RunVariant(max_frames=round(_RUN_SECONDS[dataset] * sequence.video.fps))
    plans = plan_runs(sequence, [variant], sequence.size_px[0])
    end = max(plan.frames.stop for plan in plans)
    subject = sequence.subjects[0]._replace(ground_truth=sequence.ground_truth[:end])
    results = {}
    for name in names:
        detector = _CountingDetector(sequence.name)
        parameters = load_held_out_parameters(fold)
        runs = [TrackerRun(OfflineFollower(detector, parameters=parameters), p) for p in plans]
        video = islice(sequence.video, end)
        with patch.object(*_ABLATIONS[name]) if _ABLATIONS[name] else contextlib.nullcontext():
            execute_runs(sequence._replace(video=video, subjects=[subject]), runs)
        detector.save()
        results[name] = Score.from_scores([run.score for run in runs]), detector.run_counts
    return results


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(_ABLATIONS)))
def main(names: tuple[str, ...]) -> None:
    names = list(dict.fromkeys(["nothing", *(names or _ABLATIONS)]))
    jobs = [(name, index) for name in _RUN_SECONDS for index in range(len(list_clips(name)))]
    with multiprocessing.get_context("fork").Pool() as pool:
        results = pool.starmap(partial(_score_clip, names), jobs, 1)
    rows = [[name] for name in names]
    for dataset in _RUN_SECONDS:
        clips = [each for job, each in zip(jobs, results, strict=True) if job[0] == dataset]
        for row, name in zip(rows, names, strict=True):
            mean = Score.from_scores([each[name][0] for each in clips])
            row.append(
                f"{mean.held_fraction:.2f} / {mean.wrong_fraction:.2f} / {mean.auc:.2f} / "
                f"{100 * mean.detector_runs / mean.frame_count:.0f}"
            )
        counts = sum((each["nothing"][1] for each in clips), Counter())
        shares = (f"{name} {count / counts.total():.0%}" for name, count in counts.most_common())
        print(f"Runs by trigger in {dataset}: {', '.join(shares)}")
    print(format_table(["Without (held / wrong / AUC / runs in 100 frames)", *_RUN_SECONDS], rows))


if __name__ == "__main__":
    main()
