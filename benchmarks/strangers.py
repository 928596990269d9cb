"""Measures identity errors on model-labelled clips.

strangers: each person is followed to the end of their clip. Nobody returns, so every tracking
frame from 2 s after their exit is false.

returns: a person is followed from the middle of their visit until they exit. Another visit
follows, and then the unseen half of their own. This is played both forwards and backwards. The
delay runs from the first frame with their head and torso in full view to the first frame that is
tracking with a box on them.

crossing: two men in similar clothes repeatedly occlude each other in robot-crossing.
"""

import json
import math
import multiprocessing
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import click
import cv2
import numpy as np

from benchmarks.retention import create_held_out_follower
from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.report import format_table
from firmware_app.evaluation.runs import TrackerLike
from firmware_app.evaluation.scores import HELD_IOU
from firmware_app.geometry import Box, Image
from testing.dataset_paths import SHARED_DIRECTORY

LABELS_PATH = Path(__file__).with_name("labels") / "people.json"
EXIT_GRACE_S = 2.0  # tracking is not counted as false for this long after an exit
MAX_RETURN_DELAY_S = 1.0
MEN_IN_BLACK = "black-jacket", "black-shirt"
_VISIT_PADDING_S = 2.0  # of the empty scene, before and after each visit of a return run
_HELD_OUT_GAP_S = 1.0  # omitted between the followed half of a visit and the returning half

FollowerFactory = Callable[[str], TrackerLike]  # takes the fold, "a" or "b"
Outputs = list[Box | None]  # for each frame of a run, the unmirrored box, or None if not tracking


class Person(NamedTuple):
    """One person's labels. people.json defines the fields."""

    name: str
    clip: str
    description: str
    entry_frame: int
    exit_frame: int
    start_frames: list[int]
    keyframes: dict[int, Box]

    def is_in_full_view(self, frame_index: int) -> bool:
        return min(self.keyframes) <= frame_index <= max(self.keyframes)

    def matches_box(self, frame_index: int, box: Box | None) -> bool:
        """Whether `box` exceeds `HELD_IOU` with the interpolated keyframes at `frame_index`."""
        if box is None or not self.is_in_full_view(frame_index):
            return False
        indices = list(self.keyframes)
        columns = zip(*self.keyframes.values(), strict=True)
        expected = Box(*(float(np.interp(frame_index, indices, each)) for each in columns))
        return box.iou(expected) > HELD_IOU


class Clip(NamedTuple):
    images: list[Image]
    fps: float

    def count_frames(self, duration_s: float) -> int:
        return round(duration_s * self.fps)


class Run(NamedTuple):
    """The clip's frames to play, in order. The first is one of the person's `start_frames`."""

    person: Person
    frame_indices: Sequence[int]
    mirrored: bool
    fold: str


class StrangerResult(NamedTuple):
    run: Run
    false_s: float
    lookalike_false_s: float  # the part of `false_s` caused by the other of `MEN_IN_BLACK`
    tracking_fraction: float  # of the frames from the start to the exit
    held_fraction: float  # tracking with a box on the person, of the frames in full view


class ReturnResult(NamedTuple):
    run: Run
    delay_s: float  # infinite if the person is not reacquired
    false_s: float  # tracking between `EXIT_GRACE_S` after the exit and the re-entry


class CrossingResult(NamedTuple):
    run: Run
    states: dict[int, str]  # "held", "wrong" or "lost" by keyframe, ending with the last frame


def _parse_person(fields: dict[str, Any]) -> Person:
    keyframes = {int(index): Box(*map(float, box)) for index, box in fields["keyframes"].items()}
    return Person(**fields | {"keyframes": keyframes})


@cache
def load_people() -> list[Person]:
    """Load the people of corridor and one-by-one, in order of entry within each clip."""
    return [_parse_person(each) for each in json.loads(LABELS_PATH.read_text())["people"]]


def load_crossing_subject() -> Person:
    return _parse_person(json.loads(LABELS_PATH.read_text())["crossing"])


@cache
def load_clip(name: str) -> Clip:
    reader = VideoReader(SHARED_DIRECTORY / "data/clips" / f"{name}.mp4")
    return Clip([frame.image for frame in reader], reader.fps)


def execute_run(factory: FollowerFactory, run: Run) -> Outputs:
    """Play `run` to a new follower at the clip's frame rate."""
    images, fps = load_clip(run.person.clip)
    width_px = images[0].shape[1]

    def get_image(index: int) -> Image:
        return cv2.flip(images[index], 1) if run.mirrored else images[index]

    def mirror_box(box: Box) -> Box:
        return box._replace(x=width_px - box.x - box.w) if run.mirrored else box

    start_frame, *later_frames = run.frame_indices
    initial_box = run.person.keyframes[start_frame]
    follower = factory(run.fold)
    follower.init(get_image(start_frame), mirror_box(initial_box))
    outputs: Outputs = [initial_box]
    for step, index in enumerate(later_frames, 1):
        is_tracking, box = follower.update(get_image(index), step / fps)
        outputs.append(mirror_box(Box(*box)) if is_tracking else None)
    return outputs


def _execute_runs(
    factory: FollowerFactory, runs: list[Run], process_count: int | None
) -> list[tuple[Run, Outputs]]:
    execute = partial(execute_run, factory)
    if process_count == 1:
        return [(run, execute(run)) for run in runs]
    # Planning has cached the decoded clips, and forked workers share that memory.
    with multiprocessing.get_context("fork").Pool(process_count) as pool:
        return list(zip(runs, pool.map(execute, runs, 1), strict=True))


def _plan_runs(
    people: list[Person], list_sequences: Callable[[Person], list[Sequence[int]]], quick: bool
) -> list[Run]:
    """Plan each sequence plain and mirrored, or only the first, plain, if `quick`."""
    return [
        Run(person, sequence, mirrored, "ab"[(person_index + sequence_index + mirrored) % 2])
        for person_index, person in enumerate(people)
        for sequence_index, sequence in enumerate(list_sequences(person)[: 1 if quick else None])
        for mirrored in ((False,) if quick else (False, True))
    ]


def _list_full_sequences(person: Person) -> list[Sequence[int]]:
    return [range(start, len(load_clip(person.clip).images)) for start in person.start_frames]


def _list_visits(clip_name: str) -> list[range]:
    """Return the padded frame range of each visit. People in view together share one."""
    spans: list[list[int]] = []
    for person in load_people():
        if person.clip != clip_name:
            continue
        if spans and person.entry_frame <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], person.exit_frame)
        else:
            spans.append([person.entry_frame, person.exit_frame])
    padding = load_clip(clip_name).count_frames(_VISIT_PADDING_S)
    return [range(first - padding, last + padding + 1) for first, last in spans]


def _list_return_sequences(person: Person) -> list[Sequence[int]]:
    """Return the forward and backward sequences. Neither repeats a frame that shows `person`."""
    visits = _list_visits(person.clip)
    start = person.start_frames[-1]
    own = next(visit for visit in visits if start in visit)
    other = visits[(visits.index(own) + 1) % len(visits)]
    gap = load_clip(person.clip).count_frames(_HELD_OUT_GAP_S)
    return [
        [*range(start, own.stop), *other, *range(own.start, start - gap)],
        [*range(start, own.start - 1, -1), *other, *range(own[-1], start + gap, -1)],
    ]


def _score_stranger_run(run: Run, outputs: Outputs) -> StrangerResult:
    person = run.person
    clip = load_clip(person.clip)
    grace = clip.count_frames(EXIT_GRACE_S)
    boxes = dict(zip(run.frame_indices[1:], outputs[1:], strict=True))
    false_frames = {
        index for index, box in boxes.items() if box and index >= person.exit_frame + grace
    }
    lookalike_frames = {
        index
        for other in load_people()
        if {person.name, other.name} == set(MEN_IN_BLACK)
        for index in range(other.entry_frame, other.exit_frame + grace)
    }
    return StrangerResult(
        run,
        len(false_frames) / clip.fps,
        len(false_frames & lookalike_frames) / clip.fps,
        fmean(box is not None for index, box in boxes.items() if index <= person.exit_frame),
        fmean(
            person.matches_box(*each) for each in boxes.items() if person.is_in_full_view(each[0])
        ),
    )


def _score_return_run(run: Run, outputs: Outputs) -> ReturnResult:
    person = run.person
    clip = load_clip(person.clip)
    indices = run.frame_indices
    is_absent = [not person.entry_frame <= index <= person.exit_frame for index in indices]
    exit_step = is_absent.index(True) - 1
    entry_step = is_absent.index(False, exit_step + 1)
    steps = [
        step for step in range(entry_step, len(indices)) if person.is_in_full_view(indices[step])
    ]
    held_steps = (step for step in steps if person.matches_box(indices[step], outputs[step]))
    absence = outputs[exit_step + clip.count_frames(EXIT_GRACE_S) : entry_step]
    return ReturnResult(
        run,
        (next(held_steps, math.inf) - steps[0]) / clip.fps,
        sum(box is not None for box in absence) / clip.fps,
    )


def _score_crossing_run(run: Run, outputs: Outputs) -> CrossingResult:
    person = run.person
    states = {
        index: "held" if person.matches_box(index, box) else "wrong" if box else "lost"
        for index, box in zip(run.frame_indices, outputs, strict=True)
        if index in person.keyframes and index not in person.start_frames
    }
    return CrossingResult(run, states)


def measure_strangers(
    factory: FollowerFactory, quick: bool = False, process_count: int | None = None
) -> list[StrangerResult]:
    """Follow each person to the clip's end. Unless `process_count` is 1, `factory` is pickled."""
    runs = _plan_runs(load_people(), _list_full_sequences, quick)
    return [_score_stranger_run(*each) for each in _execute_runs(factory, runs, process_count)]


def measure_returns(
    factory: FollowerFactory, quick: bool = False, process_count: int | None = None
) -> list[ReturnResult]:
    """Follow each person through an exit, another visit and a return."""
    runs = _plan_runs(load_people(), _list_return_sequences, quick)
    return [_score_return_run(*each) for each in _execute_runs(factory, runs, process_count)]


def measure_crossing(
    factory: FollowerFactory, quick: bool = False, process_count: int | None = None
) -> list[CrossingResult]:
    """Follow the subject of robot-crossing to the clip's end."""
    runs = _plan_runs([load_crossing_subject()], _list_full_sequences, quick)
    return [_score_crossing_run(*each) for each in _execute_runs(factory, runs, process_count)]


def format_strangers(results: list[StrangerResult]) -> str:
    means = {
        person.name: np.mean([each[1:] for each in results if each.run.person == person], axis=0)
        for person in load_people()
    }
    rows = [[name, *(f"{value:.2f}" for value in values)] for name, values in means.items()]
    false_s, lookalike_false_s, tracking, held = np.array(list(means.values())).T
    return (
        format_table(["Person", "False s", "On the other man in black", "Tracking", "Held"], rows)
        + f"\nFalse tracking: {false_s.sum():.2f} s in total, "
        f"{(false_s - lookalike_false_s).sum():.2f} s without the men in black confusing each "
        f"other. Own visit: tracking {tracking.mean():.3f}, held {held.mean():.3f}."
    )


def format_returns(results: list[ReturnResult]) -> str:
    rows = []
    for person in load_people():
        own = [each for each in results if each.run.person == person]
        delays = ("never" if math.isinf(each.delay_s) else f"{each.delay_s:.2f}" for each in own)
        rows.append([person.name, ", ".join(delays), f"{fmean(each.false_s for each in own):.2f}"])
    passed_count = sum(each.delay_s <= MAX_RETURN_DELAY_S for each in results)
    return (
        format_table(["Person", "Delay s, forward runs first", "False s while absent"], rows)
        + f"\nReacquired within {MAX_RETURN_DELAY_S:g} s: {passed_count} of {len(results)} runs."
    )


def format_crossing(results: list[CrossingResult]) -> str:
    rows = [
        [str(run.frame_indices[0]), "yes" if run.mirrored else "no", *states.values()]
        for run, states in results
    ]
    final_states = [row[-1] for row in rows]
    checkpoints = [state for row in rows for state in row[2:-1]]
    return (
        format_table(["Start", "Mirrored", *map(str, results[0].states)], rows)
        + f"\nEnds on the subject: {final_states.count('held')} of {len(rows)} runs. Checkpoints: "
        f"{checkpoints.count('held')} held and {checkpoints.count('wrong')} wrong "
        f"of {len(checkpoints)}."
    )


_PARTS: dict[str, tuple[Callable[..., Any], Callable[[Any], str]]] = {
    "strangers": (measure_strangers, format_strangers),
    "returns": (measure_returns, format_returns),
    "crossing": (measure_crossing, format_crossing),
}


@click.command(help=__doc__)
@click.option(
    "--part",
    "parts",
    type=click.Choice(list(_PARTS)),
    multiple=True,
    help="Run only this part. Repeatable.",
)
@click.option("--quick", is_flag=True, help="Use one start or direction, and no mirroring.")
@click.option(
    "--processes",
    "process_count",
    type=click.IntRange(min=1),
    help="The number of worker processes. The default is the CPU count.",
)
def main(parts: tuple[str, ...], quick: bool, process_count: int | None) -> None:
    for part in parts or _PARTS:
        measure, format_results = _PARTS[part]
        results = measure(create_held_out_follower, quick, process_count)
        print(format_results(results), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
