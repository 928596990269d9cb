"""Sprites of real pedestrians, segmented from MOT15 clips, for simulated worlds."""

from functools import cache

import cv2
import numpy as np

from firmware_app.camera.files import VideoReader
from firmware_app.evaluation.mot import read_mot_tracks
from firmware_app.geometry import Box, Image
from firmware_app.simulation.world import Figure, Trajectory, World
from firmware_app.tracking.patches import extract_antialiased_patch
from testing.dataset_paths import SHARED_DIRECTORY
from testing.scenes import get_street_panorama

# By clip: track IDs, each with the first of 30 frames in which that person is not occluded.
PEDESTRIANS = {
    "ADL-Rundle-6": (
        *((2, 61), (9, 465), (1, 17), (4, 57), (5, 268), (6, 61), (12, 67), (7, 335), (11, 368)),
    ),
    "PETS09-S2L1": (
        *(
            (4, 620),
            (3, 543),
            (2, 466),
            (13, 41),
            (7, 659),
            (14, 230),
            (9, 216),
            (11, 16),
            (5, 787),
        ),
    ),
}


@cache
def load_person_sprites(clip: str = "ADL-Rundle-6", count: int | None = None) -> list[list[Image]]:
    """Return each pedestrian's BGRA frames, segmented by median background subtraction."""
    directory = SHARED_DIRECTORY / "data/clips" / clip
    pedestrians = PEDESTRIANS[clip][:count]
    video = VideoReader(directory / "video.mp4")
    ground_truth = read_mot_tracks(directory / "gt.txt", video.frame_count)
    is_downsampled = video.fps > 10
    steps = range(0, 30, 2) if is_downsampled else range(8)
    required_indices = {first + step for _, first in pedestrians for step in steps}
    frames = {
        index: cv2.pyrDown(image) if is_downsampled else image
        for index, (image, _) in enumerate(video)
        if index in required_indices or index % 25 == 0
    }
    background = np.median([frames[i] for i in frames if i % 25 == 0], axis=0).astype(np.uint8)

    def extract_sprite(person: int, index: int) -> Image:
        box = Box(*(ground_truth[person][index] / (1 + is_downsampled)).tolist())
        patch, background_patch = (
            extract_antialiased_patch(image, box, 64, 160) for image in (frames[index], background)
        )
        mask: Image = (cv2.absdiff(patch, background_patch).max(axis=2) > 28).astype(np.uint8) * 255
        for operation in (cv2.MORPH_CLOSE, cv2.MORPH_OPEN):
            mask = cv2.morphologyEx(mask, operation, np.ones((4, 4), np.uint8))
        contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        cv2.drawContours(mask, contours, -1, 255, cv2.FILLED)
        # The labelled boxes jitter around the body, so centre each sprite on its mask's centroid.
        moments = cv2.moments(mask)
        centring = np.array([[1, 0, 31.5 - moments["m10"] / moments["m00"]], [0, 1, 0]])
        return cv2.warpAffine(np.dstack([patch, cv2.blur(mask, (3, 3))]), centring, (64, 160))

    return [
        [extract_sprite(person, first + step) for step in steps] for person, first in pedestrians
    ]


def create_person_world(path: Trajectory, height_deg: float, person_index: int = 0) -> World:
    return World(
        get_street_panorama(),
        [Figure(load_person_sprites(count=2)[person_index], height_deg, path)],
    )
