"""Draws the demo's street, and defines its figures and their trajectories."""

import math

import cv2
import numpy as np

from firmware_app.geometry import Image, Pair
from firmware_app.simulation.figures import Appearance, draw_person
from firmware_app.simulation.world import Figure, Trajectory, World

_PX_PER_DEG = 10


def draw_street(seed: int = 0) -> Image:
    """Draw an equirectangular panorama of 360 by 140 degrees."""
    rng = np.random.default_rng(seed)
    width = 360 * _PX_PER_DEG
    height = 140 * _PX_PER_DEG
    horizon_y = height // 2 + 70
    image: Image = np.empty((height, width, 3), np.uint8)
    image[:horizon_y] = (215, 185, 150)
    image[horizon_y:] = (85, 120, 95)
    for cell_px, amplitude in ((90, 50), (18, 22)):  # clouds and grass
        noise = rng.integers(0, amplitude, (height // cell_px, width // cell_px), np.uint8)
        shade = cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)
        image = cv2.add(image, cv2.cvtColor(shade, cv2.COLOR_GRAY2BGR))
    left = 0
    while left < width - 60:
        right = min(left + int(rng.integers(70, 170)), width)
        top = horizon_y - int(rng.integers(90, 330))
        wall_colour = (rng.integers(90, 190) + rng.integers(-22, 22, 3)).tolist()
        cv2.rectangle(image, (left, top), (right, horizon_y), wall_colour, cv2.FILLED)
        pitch_x, pitch_y = rng.integers(20, 38, 2).tolist()
        for x in range(left + 10, right - 18, pitch_x):
            for y in range(top + 12, horizon_y - 24, pitch_y):
                window_colour = (rng.integers(30, 230) + np.array([15, 5, -10])).tolist()
                cv2.rectangle(image, (x, y), (x + 11, y + 15), window_colour, cv2.FILLED)
        left = right + int(rng.integers(0, 25))
    for _ in range(2500):
        x, y, radius = rng.integers((0, horizon_y, 2), (width, height, 9)).tolist()
        cv2.circle(image, (x, y), radius, rng.integers(50, 150, 3).tolist(), cv2.FILLED)
    return cv2.GaussianBlur(image, (0, 0), 0.8)


def draw_hedge() -> Image:
    """Draw a BGRA sprite to serve as an occluder."""
    rng = np.random.default_rng(1)
    image = np.zeros((300, 220, 4), np.uint8)
    for _ in range(900):
        x, y, radius = rng.integers((18, 18, 6), (202, 290, 17)).tolist()
        leaf_colour = (*rng.integers((20, 70, 20), (70, 150, 80)).tolist(), 255)
        cv2.circle(image, (x, y), radius, leaf_colour, cv2.FILLED, cv2.LINE_AA)
    return image


def _create_looped_path(*waypoints: Pair) -> Trajectory:
    """Return a periodic trajectory through (time_s, azimuth_deg) waypoints, with sine easing."""
    times_s, azimuths_deg = np.transpose(waypoints)

    def get_direction(time_s: float) -> Pair:
        index, fraction = divmod(
            float(np.interp(time_s % times_s[-1], times_s, range(len(waypoints)))), 1
        )
        eased = index + math.sin(math.pi / 2 * fraction) ** 2
        return float(np.interp(eased, range(len(waypoints)), azimuths_deg)), -6.0

    return get_direction


def create_demo_world() -> World:
    """The subject talks, walks, and is occluded by a hedge. Meanwhile a second person arrives."""
    first = draw_person(Appearance((140, 170, 220), (30, 40, 60), (50, 50, 190), (70, 50, 40)))
    second = draw_person(
        Appearance((90, 120, 170), (25, 25, 30), (60, 190, 225), (120, 80, 50), True)
    )
    figures = [
        Figure(
            first,
            28,
            _create_looped_path((0, 6), (4, 6), (6.5, -4), (7, -4), (11.5, 26), (46, 26), (50, 6)),
        ),
        Figure(
            second,
            26,
            _create_looped_path(
                (0, -60), (7, -60), (13, 2), (16, 2), (19, -10), (42, -10), (50, -60)
            ),
        ),
    ]
    return World(draw_street(), [*figures, Figure([draw_hedge()], 36, lambda _: (29, -5))])
