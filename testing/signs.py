"""A moving stop sign: a small, fast subject of a class that the real detector knows."""

import math

import cv2
import numpy as np

from firmware_app.geometry import Image, Pair
from firmware_app.simulation.drawing import draw_hedge, draw_street
from firmware_app.simulation.world import Figure, World


def draw_stop_sign() -> Image:
    image = np.zeros((200, 200, 4), np.uint8)
    corners = np.array([(math.cos(a), math.sin(a)) for a in np.radians(np.arange(22.5, 360, 45))])
    for radius, colour in ((107, (245, 245, 245, 255)), (99, (35, 30, 200, 255))):
        cv2.fillPoly(image, [np.int32(100 + radius * corners)], colour, cv2.LINE_AA)  # type: ignore[list-item]
    # Strokes rather than putText, whose font differs between versions of OpenCV.
    letters = [
        [(28, 8), (20, 0), (8, 0), (0, 8), (0, 22), (28, 38), (28, 52), (20, 60), (8, 60), (0, 52)],
        [(0, 0), (28, 0), (14, 0), (14, 60)],
        [(8, 0), (20, 0), (28, 8), (28, 52), (20, 60), (8, 60), (0, 52), (0, 8), (8, 0)],
        [(0, 60), (0, 0), (20, 0), (28, 8), (28, 24), (20, 32), (0, 32)],
    ]
    strokes = [np.add(letter, (24 + 42 * index, 70)) for index, letter in enumerate(letters)]
    cv2.polylines(image, strokes, False, (250, 250, 250, 255), 8, cv2.LINE_AA)
    return image


# (time_s, azimuth_deg, elevation_deg): slow and fast moves, an occlusion by the hedge, a return.
_WAYPOINTS = np.array(
    [(0, 4, 1), (2, 4, 1), (5, -22, 4), (6, -22, 4), (7.6, 12, -1), (8.4, 14, 0), (10.6, 32, -2),
     (12.2, 32, -2), (14, 14, 2), (16, -6, 5), (18, 4, 1)]
)  # fmt: skip


def get_sign_direction(time_s: float) -> Pair:
    time_s = max(time_s, 0) % _WAYPOINTS[-1, 0]
    index = int(np.searchsorted(_WAYPOINTS[:, 0], time_s, side="right"))
    start = _WAYPOINTS[index - 1]
    segment = _WAYPOINTS[index] - _WAYPOINTS[index - 1]
    _, azimuth_deg, elevation_deg = (
        start + segment * math.sin(math.pi / 2 * (time_s - start[0]) / segment[0]) ** 2
    )
    return float(azimuth_deg), float(elevation_deg)


def create_sign_world() -> World:
    return World(
        draw_street(),
        [
            Figure([draw_stop_sign()], 9, get_sign_direction),
            Figure([draw_hedge()], 21, lambda _: (32, -4)),
        ],
    )
