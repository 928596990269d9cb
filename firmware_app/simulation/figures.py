"""Draws people for the demo, realistically enough for the real detector to detect them."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from firmware_app.geometry import Image, Pair

_Bgr = tuple[int, int, int]
_SIZE_PX = (200, 520)
_SUPERSAMPLING = 2


class Appearance(NamedTuple):
    """A drawn person's BGR colours and hair length."""

    skin: _Bgr
    hair: _Bgr
    shirt: _Bgr
    trousers: _Bgr
    long_hair: bool = False


def _to_bgra(colour: _Bgr, shade: float) -> list[float]:
    return [*(shade * each for each in colour), 255]


class _Canvas:
    """A supersampled BGRA canvas. x is measured from the body's midline, and y from the top."""

    def __init__(self) -> None:
        self.image = np.zeros(
            (_SUPERSAMPLING * _SIZE_PX[1], _SUPERSAMPLING * _SIZE_PX[0], 4), np.uint8
        )

    @staticmethod
    def _to_pixels(*points: Pair) -> Image:
        return np.array(_SUPERSAMPLING * np.add(points, (_SIZE_PX[0] / 2, 0)), np.int32)

    def draw_ellipse(self, centre: Pair, size: Pair, colour: _Bgr, shade: float = 1) -> None:
        box = (
            self._to_pixels(centre)[0].tolist(),
            (_SUPERSAMPLING * size[0], _SUPERSAMPLING * size[1]),
            0,
        )
        cv2.ellipse(self.image, box, _to_bgra(colour, shade), cv2.FILLED)

    def draw_polygon(self, colour: _Bgr, *points: Pair, shade: float = 1) -> None:
        cv2.fillPoly(self.image, [self._to_pixels(*points)], _to_bgra(colour, shade))

    def draw_limb(
        self, start: Pair, end: Pair, widths: Pair, colour: _Bgr, shade: float = 1
    ) -> None:
        for fraction in np.linspace(0, 1, 40).tolist():
            x, y, width = (
                a + fraction * (b - a)
                for a, b in zip((*start, widths[0]), (*end, widths[1]), strict=True)
            )
            self.draw_ellipse((x, y), (width, width), colour, shade)


def _draw_body(canvas: _Canvas, appearance: Appearance, gesture: float) -> None:
    for side in (-1, 1):
        knee = (26 * side, 380)
        ankle = (30 * side, 492)
        canvas.draw_limb((23 * side, 270), knee, (54, 40), appearance.trousers, 1 - 0.1 * side)
        canvas.draw_limb(knee, ankle, (40, 28), appearance.trousers, 1 - 0.1 * side)
        canvas.draw_ellipse((35 * side, 507), (44, 24), (35, 32, 30))
    canvas.draw_limb((0, 60), (0, 92), (26, 30), appearance.skin, 0.8)
    torso_half = (16, 84), (56, 100), (52, 160), (45, 215), (51, 268)
    canvas.draw_polygon(
        appearance.shirt, *torso_half, *((-x, y) for x, y in reversed(torso_half)), (0, 108)
    )
    canvas.draw_limb((0, 112), (0, 264), (2, 2), appearance.shirt, 0.6)
    for side, bend in ((-1, 0.1), (1, gesture)):
        elbow = 70 * side, 188
        hand = side * (73 - 45 * math.sin(bend)), 188 + 78 * math.cos(bend)
        canvas.draw_limb((52 * side, 112), elbow, (33, 27), appearance.shirt, 0.8)
        canvas.draw_limb(elbow, hand, (23, 16), appearance.skin, 0.92)
        canvas.draw_ellipse((hand[0], hand[1] + 8 * math.cos(bend)), (21, 28), appearance.skin)


def _draw_head(canvas: _Canvas, appearance: Appearance) -> None:
    canvas.draw_ellipse((0, 32), (60, 62), appearance.hair)
    for side in (-1, 1):
        canvas.draw_ellipse((26 * side, 46), (9, 16), appearance.skin, 0.85)
        if appearance.long_hair:
            canvas.draw_limb((20 * side, 30), (28 * side, 100), (22, 20), appearance.hair)
    canvas.draw_ellipse((0, 46), (50, 66), appearance.skin)
    canvas.draw_ellipse((-5, 17), (46, 24), appearance.hair)
    for side in (-1, 1):
        canvas.draw_limb((6 * side, 35), (17 * side, 35), (3, 2), appearance.hair)
        canvas.draw_ellipse((11 * side, 42), (10, 5), (225, 225, 225))
        canvas.draw_ellipse((11 * side, 42), (5, 5), (40, 30, 30))
    canvas.draw_limb((0, 46), (0, 54), (3, 7), appearance.skin, 0.82)
    canvas.draw_ellipse((0, 65), (17, 5), (90, 85, 160))


def draw_person(appearance: Appearance) -> list[Image]:
    """Return the BGRA animation frames of a person gesturing with one hand."""
    images = []
    for step in range(20):
        canvas = _Canvas()
        _draw_body(canvas, appearance, 0.2 + 1.3 * math.sin(math.pi / 2 * step / 19) ** 2)
        _draw_head(canvas, appearance)
        image = cv2.resize(canvas.image, _SIZE_PX, interpolation=cv2.INTER_AREA)
        # Darken towards the outline, to suggest a rounded surface.
        light = 0.45 + 0.55 * cv2.GaussianBlur(image[:, :, 3] / 255, (0, 0), 7)
        image[:, :, :3] = image[:, :, :3] * light[:, :, None]
        images.append(image)
    return images
