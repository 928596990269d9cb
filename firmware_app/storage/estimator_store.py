"""Stores the gimbal estimator's persistent state in `state_dir/head`."""

import contextlib
import logging
import os
from pathlib import Path

from firmware_app.errors import FollowcamError
from firmware_app.estimation.persistent_state import KeyframeMap, LastPose, PersistentState
from firmware_app.files import save_private_file
from firmware_app.geometry import Image
from firmware_app.images import from_png, to_png
from firmware_app.storage.state import Model, StoredFile

log = logging.getLogger(__name__)
_POSE_BYTES = 256


def _read_or_warn(file: StoredFile[Model]) -> Model | None:
    try:
        return file.read()
    except FollowcamError as error:
        log.warning("%s", error)
        return None


class EstimatorStore:
    """Files: pose.json (the last pose), room.json (the keyframe map) and view-N.png (keyframes)."""

    def __init__(self, state_dir: Path) -> None:
        self._directory = state_dir / "head"
        self._pose_file = StoredFile(self._directory / "pose.json", LastPose)
        self._map_file = StoredFile(self._directory / "room.json", KeyframeMap)
        self._saved_images: dict[int, Image] = {}
        self._is_pose_file_initialized = False

    def _get_image_path(self, number: int) -> Path:
        return self._directory / f"view-{number}.png"

    def load(self) -> PersistentState:
        """Load what is readable. A keyframe whose image is unreadable is dropped."""
        last_pose = _read_or_warn(self._pose_file) or LastPose()
        keyframe_map = _read_or_warn(self._map_file) or KeyframeMap()
        for record in keyframe_map.keyframes:
            with contextlib.suppress(OSError, FollowcamError):
                png = self._get_image_path(record.number).read_bytes()
                self._saved_images[record.number] = from_png(png)
        records = [
            record for record in keyframe_map.keyframes if record.number in self._saved_images
        ]
        images = tuple(self._saved_images[record.number] for record in records)
        keyframe_map = keyframe_map.model_copy(update={"keyframes": records})
        return PersistentState(last_pose, keyframe_map, images)

    def save_pose(self, last_pose: LastPose) -> None:
        """Overwrite the pose in place, without fsync.

        The page cache then merges writes, which spares an SD card and survives a process crash.
        """
        if not self._is_pose_file_initialized:
            self._pose_file.write(last_pose)
            self._is_pose_file_initialized = True
        try:
            descriptor = os.open(self._pose_file.path, os.O_WRONLY | os.O_NOFOLLOW)
        except FileNotFoundError:
            self._is_pose_file_initialized = False
            return
        with open(descriptor, "wb") as file:
            file.write(last_pose.model_dump_json().encode().ljust(_POSE_BYTES))

    def save(self, state: PersistentState) -> None:
        """Write new images first and delete old ones last, so the map never lists an absent one."""
        numbers = (record.number for record in state.keyframe_map.keyframes)
        images = dict(zip(numbers, state.images, strict=True))
        self._map_file.check_version_supported()
        for number, image in images.items():
            if self._saved_images.get(number) is not image:
                save_private_file(self._get_image_path(number), to_png(image))
        self._map_file.write(state.keyframe_map)
        self._saved_images = images
        used_paths = set(map(self._get_image_path, images))
        for path in set(self._directory.glob("view-*.png")) - used_paths:
            path.unlink()
        self._pose_file.write(state.last_pose)
