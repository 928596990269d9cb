"""Runs the follower on recorded video, and then plans the crop's path."""

from itertools import pairwise

from firmware_app.association.parameters import Parameters
from firmware_app.camera.files import Frame
from firmware_app.detection.detector import Detector
from firmware_app.evaluation.offline import OfflineFollower
from firmware_app.framing.hindsight import RecordReviser
from firmware_app.framing.offline_crop import FrameRecord, compute_crops
from firmware_app.framing.results import TrackingResult
from firmware_app.framing.scene_cuts import SceneCutDetector
from firmware_app.geometry import Box
from firmware_app.pipeline_config import PipelineConfig, create_digital_actuator, create_planner
from firmware_app.settings import Settings, override_settings

# Offline there is no deadline, and detections are more accurate than the tracker's box.
_DETECTION_INTERVAL_S = 0.4


class OfflineCropper:
    """Computes `followcam film`'s crops in two passes: track every frame, then plan the path."""

    def __init__(
        self,
        settings: Settings,
        size_px: tuple[int, int],
        detector: Detector | None,
        parameters: Parameters | None = None,
    ) -> None:
        settings = override_settings(
            settings.model_copy(update={"gimbal": None}),
            gimbal={"protocol": "digital"},
            target={"look_every_s": min(settings.target.look_every_s or 1, _DETECTION_INTERVAL_S)},
        )
        self._offline = OfflineFollower(
            detector, settings.tracker.preset, 0.0, parameters=parameters
        )
        self._config = PipelineConfig(settings, size_px)
        self._cut_detector = SceneCutDetector()
        self.size_px = self._config.output_px
        self.records: list[FrameRecord] = []
        self.cut_indices: list[int] = []  # of the first record of each scene after the first
        self._start_follower()

    def process_frame(self, frame: Frame) -> TrackingResult:
        if self._cut_detector.detect_cut(frame.image):
            self.cut_indices.append(len(self.records))
            if not self._config.settings.target.box:  # a box is valid only in the first frame
                self._start_follower()
        result = self._offline.process_frame(frame)
        manager = self._offline.target_manager
        subject_id = self._subject_id_offset + manager.subject_id
        record = FrameRecord(frame.time_s, result.state, result.objects, subject_id)
        self._reviser.add_record(record, manager.list_tracks(), manager.correction)
        return result

    def compute_crops(self) -> list[Box]:
        """Return one crop per processed frame, in source pixels. Call this after the last frame."""
        config = self._config
        crops = []
        for start, stop in pairwise([0, *self.cut_indices, len(self.records)]):
            actuator = create_digital_actuator(config)
            planner = create_planner(config, actuator)
            records = self.records[start:stop]
            crops += compute_crops(records, planner, actuator, config.settings.framing)
        return crops

    def _start_follower(self) -> None:
        """Discard all tracks. Subject IDs stay unique over the whole video."""
        self._subject_id_offset = self.records[-1].subject_id if self.records else 0
        self._reviser = RecordReviser(self.records)
        self._offline.start(self._config.settings.target)
        planner = create_planner(self._config, create_digital_actuator(self._config))
        self._offline.target_manager.is_box_allowed = planner.is_box_allowed
        self._offline.target_manager.is_box_excluded = planner.is_box_excluded
