"""Runs trackers over a sequence. All runs in one direction share one decoding of the video."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np

from firmware_app.camera.files import Frame
from firmware_app.errors import FollowcamError
from firmware_app.evaluation.ground_truth import read_boxes
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.evaluation.plans import ONE_PASS, RunPlan, RunVariant, plan_runs
from firmware_app.evaluation.scores import Score
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box, Image

_BATCH_BYTES = 60_000_000


class TrackerLike(Protocol):
    """The tracker interface that is scored. `update` returns (is_tracking, box)."""

    def init(self, frame: Image, box: Box, /) -> Any: ...
    def update(self, frame: Image, time_s: float, /) -> tuple[bool, Any]: ...


TrackerFactories = Mapping[str, Callable[[], TrackerLike]]
IndexedFrame = tuple[int, Frame]


class TrackerRun:
    """One tracker on one plan. It receives only the initial box, and decoding is not timed."""

    def __init__(self, tracker: TrackerLike, plan: RunPlan) -> None:
        self.tracker = tracker
        self.plan = plan
        self.rows: list[tuple[float, ...]] = []  # is_tracking, x, y, w, h
        self._start_s = 0.0
        self._cpu_s = 0.0

    def process_frames(self, frames: Iterable[Frame]) -> None:
        for image, time_s in frames:
            if self.rows:
                cpu_start_s = time.process_time()
                is_tracking, box = self.tracker.update(image, abs(time_s - self._start_s))
                self._cpu_s += time.process_time() - cpu_start_s
            else:
                self.tracker.init(image, self.plan.initial_box)
                is_tracking = True
                box = self.plan.initial_box
                self._start_s = time_s
            self.rows.append((is_tracking, *box))

    @property
    def score(self) -> Score:
        table = np.array(self.rows, float)
        tracker = self.tracker
        return Score.from_boxes(table[:, 1:], self.plan.ground_truth, table[:, 0] > 0)._replace(
            cpu_s=self._cpu_s,
            detector_runs=tracker.detector.run_count if isinstance(tracker, OfflineFollower) else 0,
        )


def _process_in_batches(
    runs: list[TrackerRun], frames: Iterator[IndexedFrame], frame_bytes: int
) -> None:
    """Give each run a batch at a time, so that its CPU cache behaves as if it ran alone."""
    while batch := dict(itertools.islice(frames, max(_BATCH_BYTES // frame_bytes, 1))):
        mirrored: dict[int, Frame] = {}
        for run in runs:
            indices = [index for index in batch if index in run.plan.frames]
            for index in set(indices) - set(mirrored) if run.plan.mirrored else ():
                mirrored[index] = Frame(cv2.flip(batch[index].image, 1), batch[index].time_s)
            run.process_frames(
                (mirrored if run.plan.mirrored else batch)[index] for index in indices
            )


def _reverse_frames(frames: Iterator[IndexedFrame]) -> Iterator[IndexedFrame]:
    with tempfile.TemporaryFile() as file:  # the frames may not fit in memory
        times_s = []
        for _, (image, time_s) in frames:
            image.tofile(file)
            times_s.append(time_s)
        for index in reversed(range(len(times_s))):
            file.seek(index * image.size)
            loaded = np.fromfile(file, np.uint8, image.size).reshape(image.shape)
            yield index, Frame(loaded, times_s[index])


def execute_runs(sequence: AnnotatedSequence, runs: list[TrackerRun]) -> None:
    """Process the sequence's frames in all `runs`: the forward ones, then the reversed ones."""
    width_px, height_px = sequence.size_px
    for reverse in (False, True):
        if selected := [run for run in runs if (run.plan.frames.step < 0) == reverse]:
            frames = enumerate(sequence.iter_frames())
            _process_in_batches(
                selected, _reverse_frames(frames) if reverse else frames, 3 * width_px * height_px
            )


def score_runs(
    factories: TrackerFactories,
    sequence: AnnotatedSequence,
    variants: Iterable[RunVariant] = ONE_PASS,
) -> dict[str, Score]:
    """Return each tracker's mean score over the sequence's runs."""
    plans = plan_runs(sequence, variants, sequence.size_px[0])
    if not plans:
        raise FollowcamError("The sequence is too short to score. Label at least 2 frames.")
    runs = {
        name: [TrackerRun(factory(), plan) for plan in plans] for name, factory in factories.items()
    }
    execute_runs(sequence, [run for each in runs.values() for run in each])
    return {name: Score.from_scores([run.score for run in each]) for name, each in runs.items()}


def score_file(directory: Path, sequence: AnnotatedSequence) -> Score:
    """Score the boxes that another tracker wrote to `directory`/NAME.txt."""
    path = directory / f"{sequence.name}.txt"
    if len(sequence.subjects) > 1:
        raise FollowcamError(
            f"{sequence.name} labels many people, so one file of boxes cannot be scored on it. "
            "Omit that directory, or --boxes."
        )
    boxes = read_boxes(path)
    if len(boxes) != len(sequence.ground_truth):
        raise FollowcamError(
            f"{path} has {len(boxes)} boxes for {len(sequence.ground_truth)} frames. "
            "Give one line per frame."
        )
    return Score.from_boxes(boxes, sequence.ground_truth)
