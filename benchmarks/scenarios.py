"""Synthetic test videos of person sprites over photographs, most based on user reports.

Each builder takes `assets`: the sprite animations of five people, then an occluder image's path.
The docstrings of `REPORTED_SCENARIOS` label the rows of `benchmarks.reported_failures`.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.folds import CROWD_CLIP_BY_FOLD, list_background_images
from firmware_app.camera.files import Frame
from firmware_app.evaluation.ground_truth import AnnotatedSubject
from firmware_app.evaluation.sequences import AnnotatedSequence
from firmware_app.geometry import Box, Image, compute_ramp, get_image_bounds
from testing.people import load_person_sprites

SIZE_PX = 640, 480
_IMAGE_BOUNDS = Box(0, 0, *SIZE_PX)
_GRAYSCALE_MATRIX = np.tile([0.114, 0.587, 0.299], (3, 1))


def paste_sprite(
    image: Image, sprite: Image, box: Box, colour_matrix: np.ndarray | None = None
) -> None:
    """Alpha-blend a BGRA `sprite` into `box`, in place, transformed by `colour_matrix`."""
    x, y, w, h = map(int, box.scale_by(1.1).intersection(get_image_bounds(image)))
    if w and h:
        rows, columns = sprite.shape[:2]
        affine = np.array([[box.w / columns, 0, box.x - x], [0, box.h / rows, box.y - y]])
        warped = cv2.warpAffine(sprite, affine, (w, h))
        region = image[y : y + h, x : x + w]
        colours = warped[:, :, :3].copy()
        alpha = warped[:, :, 3] / np.float32(255)
        colours = colours if colour_matrix is None else cv2.transform(colours, colour_matrix)
        region[:] = cv2.blendLinear(colours, region, alpha, 1 - alpha)


def to_grayscale(image: Image, gain: float) -> Image:
    return cv2.transform(image, gain * _GRAYSCALE_MATRIX)


def sample_light_matrix(rng: random.Random) -> np.ndarray:
    """Return random per-channel gains that simulate coloured stage lighting."""
    return np.diag(rng.sample([rng.uniform(0.9, 1.3), rng.uniform(0.15, 1), 0.2], 3))


class AnimatedSprite(NamedTuple):
    images: list[Image]
    compute_box: Callable[[float], Box]
    compute_colour_matrix: Callable[[float], np.ndarray | None] = lambda _: None


class SyntheticScenario(NamedTuple):
    duration_s: float
    subject: AnimatedSprite
    behind: tuple[AnimatedSprite, ...] = ()
    in_front: tuple[AnimatedSprite, ...] = ()
    postprocess_image: Callable[[Image, float], Image] = lambda image, _: image
    is_occluded: Callable[[float], bool] = lambda _: False
    margin_px: float = 0.0  # added around the ground-truth box


def _build_person_box(x: float, height: float, bottom_y: float = 370) -> Box:
    return Box(x - 0.2 * height, bottom_y - height, 0.4 * height, height)


def _interpolate_cosine(time_s: float, start_s: float, duration_s: float) -> float:
    return 0.5 - 0.5 * math.cos(math.pi * compute_ramp(time_s, start_s, start_s + duration_s))


def build_swap_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """Two people swap positions, up to three times."""
    amplitude_px = rng.uniform(40, 90) * rng.choice([-1, 1])
    duration_s = rng.uniform(1.2, 3.5)
    swap_count = rng.randint(1, 3)
    heights = [rng.uniform(170, 230) for _ in range(2)]

    def compute_offset_px(time_s: float) -> float:
        phase = sum(
            _interpolate_cosine(time_s, 2 + slot * (duration_s + 0.7), duration_s)
            for slot in range(swap_count)
        )
        return amplitude_px * math.cos(math.pi * phase)

    subject = AnimatedSprite(
        assets[0], lambda t: _build_person_box(320 + compute_offset_px(t), heights[0])
    )
    other = (
        AnimatedSprite(
            assets[1], lambda t: _build_person_box(320 - compute_offset_px(t), heights[1], 376)
        ),
    )
    return SyntheticScenario(
        4 + swap_count * (duration_s + 0.7), subject, *rng.sample([other, ()], 2)
    )


def build_close_up_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """Someone walks up to the lens, and back."""
    duration_s = rng.uniform(2.5, 6)
    max_scale = rng.uniform(3, 5.5)
    x = rng.uniform(220, 420)

    def compute_box(time_s: float) -> Box:
        progress = _interpolate_cosine(time_s, 1.5, duration_s) - _interpolate_cosine(
            time_s, 3 + duration_s, duration_s
        )
        height = 190 / (1 - progress * (1 - 1 / max_scale))
        return _build_person_box(x + 40 * math.sin(0.6 * time_s), height, 255 + 0.55 * height)

    return SyntheticScenario(5 + 2 * duration_s, AnimatedSprite(assets[0], compute_box))


def build_night_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """The camera switches to grayscale while the subject is absent."""
    absence_s = rng.uniform(2, 6)
    height = rng.uniform(160, 230)
    gain = rng.uniform(0.6, 1.1)
    speed_px_s = rng.uniform(120, 260)
    exit_sign = rng.choice([-1, 1])
    entry_sign = rng.choice([-1, 1])
    exit_s = 1.5 + 400 / speed_px_s

    def compute_box(time_s: float) -> Box:
        if time_s < exit_s + absence_s:
            return _build_person_box(320 + exit_sign * speed_px_s * max(time_s - 1.5, 0), height)
        distance_px = max(400 - speed_px_s * (time_s - exit_s - absence_s), 60)
        return _build_person_box(320 + entry_sign * distance_px, height)

    def postprocess_image(image: Image, time_s: float) -> Image:
        return to_grayscale(image, gain) if time_s > exit_s + absence_s / 2 else image

    return SyntheticScenario(
        2 * exit_s + absence_s + 1.5,
        AnimatedSprite(assets[0], compute_box),
        postprocess_image=postprocess_image,
    )


def build_spotlight_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """The light on the subject changes colour every second or two."""
    interval_s = rng.uniform(1, 2.5)
    rate_rad_s = rng.uniform(0.3, 0.9)
    height = rng.uniform(160, 230)
    lights = [None, *(sample_light_matrix(rng) for _ in range(12))]
    return SyntheticScenario(
        10,
        AnimatedSprite(
            assets[0],
            lambda t: _build_person_box(320 + 180 * math.sin(rate_rad_s * t), height),
            lambda t: lights[int(max(t - 1, 0) / interval_s)],
        ),
    )


def build_cover_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """A loosely boxed object of no class is occluded for 15 s, and reappears."""
    object_image = np.zeros((64, 64, 4), np.uint8)
    for _ in range(9):
        blob = [rng.uniform(22, 42) for _ in "xy"], [rng.uniform(12, 44) for _ in "wh"], 0
        cv2.ellipse(object_image, blob, (*(rng.uniform(0, 255) for _ in "bgr"), 255), cv2.FILLED)
    occluder = cv2.cvtColor(cv2.resize(cv2.imread(str(assets[-1])), (150, 200)), cv2.COLOR_BGR2BGRA)
    side_px = rng.uniform(50, 80)
    duration_s = rng.uniform(1.5, 3)
    exit_sign = rng.choice([-1, 1])

    def compute_box(time_s: float) -> Box:
        x = (
            130
            + 190 * _interpolate_cosine(time_s, 1.5, duration_s)
            + 190 * exit_sign * _interpolate_cosine(time_s, 16 + duration_s, duration_s)
        )
        return Box.from_centre((x, 250), (side_px, side_px))

    return SyntheticScenario(
        18 + 2 * duration_s,
        AnimatedSprite([object_image], compute_box),
        in_front=(AnimatedSprite([occluder], lambda _: Box(245, 150, 150, 200)),),
        is_occluded=lambda t: abs(compute_box(t).centre[0] - 320) < 65,
        margin_px=rng.uniform(8, 14),
    )


def build_crowd_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """People walk, stop and reverse at random. For training only."""
    base_height = rng.uniform(110, 220)

    def create_walker(images: list, depth: float) -> AnimatedSprite:
        times_s = [0.0]
        xs = [rng.uniform(60, 580)]
        while times_s[-1] < 14:
            xs.append(xs[-1] if rng.random() < 0.25 else rng.uniform(-40, 680))
            times_s.append(
                times_s[-1] + 1 + abs(xs[-1] - xs[-2]) / base_height / rng.uniform(0.4, 1)
            )
        height = base_height * depth * rng.uniform(0.9, 1.1)
        bottom_y = 200 + 0.75 * base_height * depth
        return AnimatedSprite(
            images, lambda t: _build_person_box(np.interp(t, times_s, xs), height, bottom_y)
        )

    depths = sorted(rng.uniform(0.75, 1.35) for _ in range(rng.randint(3, 5)))
    sprites = list(map(create_walker, assets, depths))

    def compute_clearance_px(index: int) -> float:
        box = sprites[index].compute_box(0)
        return min(
            abs(each.compute_box(0).x - box.x) for each in sprites if each is not sprites[index]
        )

    index = max(range(len(sprites)), key=compute_clearance_px)
    return SyntheticScenario(
        14, sprites[index], tuple(sprites[:index]), tuple(sprites[index + 1 :])
    )


def build_visitors_scenario(rng: random.Random, assets: list) -> SyntheticScenario:
    """The subject exits, distractors enter one by one, and the subject returns. For training."""
    base_height = rng.uniform(130, 330)
    stay_s = rng.uniform(2.5, 4)

    def create_visitor(images: list, slots: list[int]) -> AnimatedSprite:
        times_s = []
        xs = []
        height = base_height * rng.uniform(0.85, 1.15)
        for slot in slots:
            edge_x = rng.choice([-0.4 * base_height, 640 + 0.4 * base_height])
            stop_x = rng.uniform(200, 440)
            times_s += [stay_s * (slot + fraction) for fraction in (-0.4, 0, 0.35, 0.8)]
            xs += [edge_x, stop_x, stop_x + rng.uniform(-40, 40), edge_x]
        xs[-1] = xs[-1] if len(slots) == 1 else xs[-2]

        def compute_box(time_s: float) -> Box:
            is_absent = len(slots) > 1 and times_s[3] < time_s < times_s[4]
            return _build_person_box(
                -1e3 if is_absent else np.interp(time_s, times_s, xs), height, 240 + base_height / 2
            )

        return AnimatedSprite(images, compute_box)

    distractors = tuple(create_visitor(assets[slot], [1.2 * slot]) for slot in (1, 2, 3))
    return SyntheticScenario(5.4 * stay_s, create_visitor(assets[0], [0, 4.8]), distractors)


REPORTED_SCENARIOS = (
    build_swap_scenario,
    build_close_up_scenario,
    build_night_scenario,
    build_spotlight_scenario,
    build_cover_scenario,
)


@dataclass
class _RenderedVideo:
    scenario: SyntheticScenario
    background: Image
    times_s: np.ndarray

    def __iter__(self) -> Iterator[Frame]:
        scenario = self.scenario
        shape = (3, *self.background.shape)
        noise = np.random.default_rng(0).integers(0, 6, shape, np.uint8)
        for index, time_s in enumerate(self.times_s.tolist()):
            image = self.background.copy()
            for sprite in (*scenario.behind, scenario.subject, *scenario.in_front):
                pose = sprite.images[int(12 * time_s) % len(sprite.images)]
                colour_matrix = sprite.compute_colour_matrix(time_s)
                paste_sprite(image, pose, sprite.compute_box(time_s), colour_matrix)
            yield Frame(
                scenario.postprocess_image(cv2.add(image, noise[index % 3]), time_s), time_s
            )


def render_scenario(build_scenario: Callable, fold: str, seed: int) -> AnnotatedSequence:
    """Build a sequence and its ground truth from the sprites and backgrounds of `fold`."""
    name = build_scenario.__name__.removeprefix("build_").removesuffix("_scenario")
    rng = random.Random(f"{name} {fold} {seed}")  # renaming a builder changes its scenes
    background_path, occluder_path = rng.sample(list_background_images(fold), 2)
    scenario = build_scenario(
        rng, [*rng.sample(load_person_sprites(CROWD_CLIP_BY_FOLD[fold]), 5), occluder_path]
    )
    times_s = np.arange(0, scenario.duration_s, 1 / rng.choice([10, 15, 30]))
    ground_truth = np.full((len(times_s), 4), np.nan)
    for row, time_s in zip(ground_truth, times_s, strict=True):
        box = scenario.subject.compute_box(time_s)
        visible = box.intersection(_IMAGE_BOUNDS)
        if visible.w > 0.3 * box.w and not scenario.is_occluded(time_s):
            row[:] = np.add(visible, np.array([-1, -1, 2, 2]) * scenario.margin_px)
    video = _RenderedVideo(scenario, cv2.resize(cv2.imread(str(background_path)), SIZE_PX), times_s)
    return AnnotatedSequence(
        f"{name} {seed}", video, SIZE_PX, [AnnotatedSubject.from_boxes(ground_truth)]
    )
