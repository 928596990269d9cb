"""The part of the gimbal estimate that survives a restart: the last pose and the keyframe map."""

import math
from typing import Literal, NamedTuple

from pydantic import Field

from firmware_app.estimation.calibration.result import Mounting
from firmware_app.estimation.feedback_filter import FeedbackFit
from firmware_app.estimation.lens import Lens
from firmware_app.estimation.odometry.registration import Thumbnail
from firmware_app.estimation.relocalization.keyframes import MAX_KEYFRAMES, Keyframe
from firmware_app.estimation.stored_model import FrozenModel
from firmware_app.estimation.zoom import SCALE_TOLERANCE, ZoomFit
from firmware_app.geometry import Box, Image, Pair, get_image_size


class LastPose(FrozenModel):
    """The contents of head/pose.json, which change with every move."""

    version: Literal[1] = 1
    pose_deg: Pair = (0.0, 0.0)
    orientation_deg: Pair = (0.0, 0.0)
    zoom: float = Field(default=1.0, gt=0)

    def has_moved_from(self, other: "LastPose") -> bool:
        moved_deg = math.dist(self.pose_deg, other.pose_deg)
        return moved_deg > 0.2 or abs(self.zoom / other.zoom - 1) > 0.02


class KeyframeRecord(FrozenModel):
    """A keyframe's metadata. Its image is stored separately."""

    number: int = Field(ge=0)
    orientation_deg: Pair
    submap: int
    hits: int
    focal_px: float = Field(gt=0)
    subject: tuple[float, float, float, float] | None

    @classmethod
    def from_keyframe(cls, keyframe: Keyframe) -> "KeyframeRecord":
        return cls(
            number=keyframe.number,
            orientation_deg=keyframe.orientation_deg,
            submap=keyframe.submap,
            hits=keyframe.hits,
            focal_px=keyframe.thumbnail.lens.focal_px,
            subject=keyframe.thumbnail.subject,
        )

    def to_keyframe(self, grey: Image, barrel: float) -> Keyframe:
        lens = Lens(*get_image_size(grey), self.focal_px, barrel)
        thumbnail = Thumbnail(grey, lens, self.subject and Box(*self.subject))
        return Keyframe(self.number, thumbnail, self.orientation_deg, self.submap, self.hits)


class KeyframeMap(FrozenModel):
    """The contents of head/room.json: the keyframes, the fits, and the hardware they hold for."""

    version: Literal[1] = 1
    head: str = ""  # the gimbal's protocol
    camera: str = ""  # every setting that determines the direction of a pixel
    barrel: float = 0.0
    mounting: Mounting = Mounting()
    zero_elevation_deg: float = 0.0
    feedback_fits: tuple[FeedbackFit, FeedbackFit] = (FeedbackFit(), FeedbackFit())
    zoom: ZoomFit = ZoomFit()
    uncertainties_deg: dict[int, float] = Field(default={})  # by submap
    keyframes: list[KeyframeRecord] = Field(default=[], max_length=MAX_KEYFRAMES)


class PersistentState(NamedTuple):
    """Everything that the gimbal estimator restores at startup."""

    last_pose: LastPose = LastPose()
    keyframe_map: KeyframeMap = KeyframeMap()
    images: tuple[Image, ...] = ()  # one for each keyframe

    def adapt_to_hardware(
        self, protocol: str, camera_id: str, barrel: float, mounting: Mounting
    ) -> "PersistentState":
        """Discard whatever was measured with different hardware."""
        stored = self.keyframe_map
        if (stored.head, stored.camera) != (protocol, camera_id):
            pose_deg = self.last_pose.pose_deg if stored.head in (protocol, "") else (0.0, 0.0)
            return PersistentState(
                LastPose(pose_deg=pose_deg, orientation_deg=mounting.to_image(*pose_deg)),
                KeyframeMap(head=protocol, camera=camera_id, barrel=barrel, mounting=mounting),
            )
        state = self
        if stored.barrel != barrel:
            state = state._drop_keyframes()._update_map(barrel=barrel)
        if stored.mounting != mounting:
            state = state._reset_feedback_fits()._update_map(mounting=mounting)
        return state

    def reset_to_wide_end(self) -> "PersistentState":
        """Set the zoom to 1 after a calibration, for which `camera.hfov_deg` is ground truth."""
        last = self.last_pose
        is_scale_correct = abs(last.zoom - 1) < SCALE_TOLERANCE
        state = self if is_scale_correct else self._drop_keyframes()
        zoom_fit = state.keyframe_map.zoom.model_copy(update={"is_confirmed": True})
        # While the zoom was only assumed, every rotation was measured at the wrong scale.
        scale = 1.0 if is_scale_correct or self.keyframe_map.zoom.is_confirmed else last.zoom
        orientation_deg = last.orientation_deg[0] * scale, last.orientation_deg[1] * scale
        last = last.model_copy(update={"zoom": 1.0, "orientation_deg": orientation_deg})
        return state._update_map(zoom=zoom_fit)._replace(last_pose=last)

    def _update_map(self, **changes: object) -> "PersistentState":
        return self._replace(keyframe_map=self.keyframe_map.model_copy(update=changes))

    def _reset_feedback_fits(self) -> "PersistentState":
        fits = (FeedbackFit(zero_deg=fit.zero_deg) for fit in self.keyframe_map.feedback_fits)
        return self._update_map(feedback_fits=tuple(fits))

    def _drop_keyframes(self) -> "PersistentState":
        state = self._reset_feedback_fits()._update_map(keyframes=[], zoom=ZoomFit())
        return state._replace(images=())
