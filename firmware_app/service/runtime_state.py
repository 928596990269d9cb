"""Everything that outlasts a reload. The daemon and its loop are rebuilt around it."""

from dataclasses import dataclass, field
from typing import Any

from firmware_app.detection.decode import Detection
from firmware_app.detection.worker import DetectorWorker
from firmware_app.pipeline import Pipeline
from firmware_app.service.disk_writer import DiskWriter
from firmware_app.service.faults import OverloadMonitor
from firmware_app.service.subject_memory import SubjectMemory
from firmware_app.status import Status
from firmware_app.storage.state import OperatorState
from firmware_app.web.state_hub import StateHub


@dataclass
class RuntimeState:
    """Only the running loop writes to it, or the main thread between two loops."""

    hub: StateHub
    # By name, with the values that each was built from. One is reused while those are unchanged.
    components: dict[str, tuple[object, Any]] = field(default_factory=dict)
    disk: DiskWriter | None = None
    saved_operator: OperatorState = field(default_factory=OperatorState)
    # The latest pipeline. After a reload it is replaced at the next frame.
    pipeline: Pipeline | None = None
    pipeline_detector: DetectorWorker | None = None  # the one to which it sends requests
    unlogged_detections: list[Detection] | None = None  # handled since the latest frame
    used_box: tuple[float, ...] | None = None  # target.box applies to one frame only
    subject_memory: SubjectMemory = field(default_factory=SubjectMemory)
    status: Status = field(default_factory=Status)  # of the latest frame
    frame_count: int = 0
    overload: OverloadMonitor = field(default_factory=OverloadMonitor)
