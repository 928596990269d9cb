"""Injects a fault into real video every few seconds, as training data for association."""

import random
from collections import defaultdict
from functools import partial

import cv2
import numpy as np

from benchmarks.folds import CROWD_CLIP_BY_FOLD, list_background_images
from benchmarks.scenarios import paste_sprite, sample_light_matrix, to_grayscale
from firmware_app.geometry import Box, Floats, Image, get_image_bounds
from testing.people import load_person_sprites

_KINDS = ("blackout", "cut", "occluder") * 3 + ("cover",) * 5 + ("spotlight",)


def cover_boxes(image: Image, photograph: Image, boxes: Floats) -> Image:
    """Return a copy of `image` with `photograph` over the padded union of `boxes`."""
    left, top = np.nanmin(boxes[:, :2] - 0.15 * boxes[:, 2:], axis=0).clip(0).astype(int)
    right, bottom = np.nanmax(boxes[:, :2] + 1.15 * boxes[:, 2:], axis=0).astype(int)
    if (region := (image := image.copy())[top:bottom, left:right]).size:
        region[:] = cv2.resize(photograph, region.shape[1::-1], interpolation=cv2.INTER_AREA)
    return image


def _draw_occluder(image: Image, sprite: Image, box: Box) -> Image:
    paste_sprite(image := image.copy(), sprite, box)
    return image


def _draw_spotlight(image: Image, box: Box, light: np.ndarray) -> Image:
    x, y, w, h = map(int, box.scale_by(1.3).intersection(get_image_bounds(image)))
    if w and h:
        disc = cv2.cvtColor(image[y : y + h, x : x + w], cv2.COLOR_BGR2BGRA)
        disc[:, :, 3] = 255 * (np.outer(np.hanning(h), np.hanning(w)) * 4).clip(0, 1)
        paste_sprite(image := image.copy(), disc, Box(x, y, w, h), light)
    return image


class FaultInjector:
    """A random schedule of blackouts, cuts, occlusions and lighting changes for one clip."""

    def __init__(
        self, ground_truth: Floats, fps: float, fold: str, rng: random.Random, only_blackouts: bool
    ) -> None:
        self.ground_truth = ground_truth.copy()
        self.dropped_frames = set()
        self.occluder_boxes = np.full_like(ground_truth, np.nan)
        self._changes = defaultdict(list)
        self._lights = {}
        start = round(rng.uniform(0.5, 3) * fps)
        while start < len(ground_truth):
            duration_s = rng.choice([0.4, 1, 1, 1, 2, 4])
            frames = range(start, min(start + round(duration_s * fps), len(ground_truth)))
            if not np.isnan(ground_truth[frames]).any():
                self._add_fault(
                    "blackout" if only_blackouts else rng.choice(_KINDS), frames, fold, rng
                )
            if rng.random() < 0.2 and not only_blackouts:
                gains = np.diag([rng.uniform(0.75, 1.25) for _ in "bgr"]) * rng.uniform(0.45, 1.3)
                self._lights[rng.choice(frames)] = rng.choice(
                    [
                        partial(to_grayscale, gain=gains[1, 1]),
                        partial(cv2.transform, m=gains),
                        np.asarray,
                    ]
                )
            start = frames.stop + round(rng.uniform(1.5, 3) * fps)
        self._light = np.asarray

    def _add_fault(self, kind: str, frames: range, fold: str, rng: random.Random) -> None:
        boxes = self.ground_truth[frames]
        middle = Box(*self.ground_truth[frames[len(frames) // 2]])
        photograph = cv2.pyrDown(cv2.imread(str(rng.choice(list_background_images(fold)))))
        sprites = rng.choice(load_person_sprites(CROWD_CLIP_BY_FOLD[fold]))
        light = sample_light_matrix(rng)
        height = max(middle.h, 1.6 * middle.side) * rng.uniform(1, 1.4)
        occluder = Box.from_centre(middle.centre, (0.4 * height, height))
        travel_px = rng.choice([-1, 1]) * 1.2 * height
        for step, index in enumerate(frames):
            changes = self._changes[index]
            if kind == "cut" and step < 30:
                self.dropped_frames.add(index)
            elif kind == "blackout":
                changes.append(np.zeros_like)
            elif kind == "cover":
                changes.append(partial(cover_boxes, photograph=photograph, boxes=boxes))
            elif kind == "spotlight":
                changes.append(partial(_draw_spotlight, box=Box(*boxes[step]), light=light))
            elif kind == "occluder":
                box = occluder.translate_by(travel_px * (2 * step / len(frames) - 1), 0.05 * height)
                self.occluder_boxes[index] = box
                changes.append(partial(_draw_occluder, sprite=sprites[step // 2 % 8], box=box))
        if kind in ("blackout", "cover"):
            self.ground_truth[frames] = np.nan

    def apply_faults(self, index: int, image: Image) -> Image:
        """Call it for each frame in sequence, since a change of lighting persists."""
        self._light = self._lights.get(index, self._light)
        for change in (*self._changes[index], self._light):
            image = change(image)
        return image
