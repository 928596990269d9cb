"""Times each stage of the daemon's work on drawn frames, and estimates the frame rate."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from statistics import fmean
from typing import Literal, NamedTuple

import av

from firmware_app.association.scheduler import FRAME_BUDGET
from firmware_app.camera.decoder import to_raw_image
from firmware_app.camera.live import Capture
from firmware_app.camera.raw_image import RawImage, compute_downscale_factor
from firmware_app.detection.detector import Detector
from firmware_app.geometry import Image, get_image_bounds
from firmware_app.images import from_jpeg, to_jpeg
from firmware_app.media.h264 import HARDWARE_ENCODER, SOFTWARE_ENCODER, RawFrame, VideoEncoder
from firmware_app.pipeline import Inputs, Pipeline
from firmware_app.pipeline_config import PipelineConfig
from firmware_app.service.warm_up import warm_up
from firmware_app.settings import Settings
from firmware_app.simulation.drawing import create_demo_world, draw_street
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.rig import Rig, RigSpec

FULL_RATE_FPS = 30
CAMERA_SIZES_PX = (1920, 1080), (1280, 720), (640, 480)
STAGES = "decode", "convert", "follow", "crop", "encode", "detect"
_THREADS = ("decode",), ("convert", "follow"), ("crop",), ("encode",), ("detect",)
_MAX_UTILIZATION = 0.75  # for bursts, and for cold caches between real frames
_DETECTOR_RUNS_PER_S = 1.0  # in whole frames, which is about what a lecture needs
_WARM_UP_COUNT = 5
_FRAME_COUNT = 24
_WALK_START_S = 4.0  # in the demo's scene

StageTimes = dict[str, float]  # seconds a frame


class Workload(NamedTuple):
    """What one installation does with each frame."""

    codec: Literal["mjpeg", "h264"]
    has_motors: bool  # or else the shot is a crop
    is_encoding: bool


RECIPES = {
    "lecture": Workload("h264", has_motors=True, is_encoding=False),
    "pet": Workload("mjpeg", has_motors=True, is_encoding=True),
    "webcam": Workload("mjpeg", has_motors=False, is_encoding=True),
}


def estimate_fps(times_s: StageTimes, core_count: int) -> float:
    """The rate that the busiest thread and all the cores can each sustain."""
    thread_s = max(sum(times_s.get(stage, 0) for stage in stages) for stages in _THREADS)
    return _MAX_UTILIZATION / max(thread_s, sum(times_s.values()) / core_count)


def measure_detection_s(detector: Detector) -> float:
    """The time of one run on a whole frame."""
    image = draw_street()[:480, :640]
    durations_s = []
    for _ in range(3):
        start_s = time.perf_counter()
        detector.detect_region(image, get_image_bounds(image), FRAME_BUDGET, 0.1)
        durations_s.append(time.perf_counter() - start_s)
    return min(durations_s)


class _StageTimer:
    def __init__(self) -> None:
        self.durations_s = defaultdict[str, list[float]](list)

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        start_s = time.perf_counter()
        yield
        self.durations_s[name].append(time.perf_counter() - start_s)


def _create_camera(codec: str, timer: _StageTimer) -> Callable[[Image, float], RawImage]:
    """Return a function that encodes an image as a camera would, and times decoding it."""
    encoder = VideoEncoder((SOFTWARE_ENCODER,), FULL_RATE_FPS, None)
    decoder = av.CodecContext.create("h264", "r")
    decoder.thread_count = 1

    def transmit_jpeg(image: Image, _: float) -> RawImage:
        jpeg = to_jpeg(image)
        with timer.time_stage("decode"):
            return RawImage((from_jpeg(jpeg),))

    def transmit_h264(image: Image, time_s: float) -> RawImage:
        (packet,) = encoder.encode(RawFrame(RawImage((image,)).to_i420(), "smpte170m", time_s))
        with timer.time_stage("decode"):
            (frame,) = decoder.decode(av.Packet(packet.data))
            return to_raw_image(frame)

    return transmit_h264 if codec == "h264" else transmit_jpeg


def measure_stages(workload: Workload, size_px: tuple[int, int], detection_s: float) -> StageTimes:
    """Follow a walking figure with a simulated head. Drawing the frames is not timed."""
    warm_up()
    rig = Rig(RigSpec(size_px=size_px, frame_drop_rate=0), create_demo_world())
    driver = SimulationDriver(rig)
    rig.scene_start_s = driver.now_s - _WALK_START_S
    settings = Settings.model_validate(
        {
            "target": {"box": rig.scene.get_subject_box(rig.view, _WALK_START_S)},
            "gimbal": driver.gimbal if workload.has_motors else {"protocol": "digital"},
        }
    )
    config = PipelineConfig(settings, size_px, reduction=compute_downscale_factor(size_px))
    pipeline = Pipeline(config)
    timer = _StageTimer()
    transmit_image = _create_camera(workload.codec, timer)
    encoder = VideoEncoder((HARDWARE_ENCODER, SOFTWARE_ENCODER), FULL_RATE_FPS, None)
    for exposure in islice(driver.iter_exposures(60), _WARM_UP_COUNT + _FRAME_COUNT):
        now_s = driver.now_s
        image = transmit_image(rig.render_exposure(exposure), now_s)
        with timer.time_stage("convert"):
            frame = Capture.from_raw_image(image, now_s).frame
        with timer.time_stage("follow"):
            decision = pipeline.step(Inputs(frame, now_s))
            pipeline.update_deferred(now_s)
        driver.send_command(decision.actuation.command)
        if workload.is_encoding:
            with timer.time_stage("crop"):
                box = config.to_source_box(decision.crop) or image.bounds
                planes = image.crop_and_resize(box, config.output_px).to_i420()
            with timer.time_stage("encode"):
                encoder.encode(RawFrame(planes, image.matrix, now_s))
    times_s = {name: fmean(each[_WARM_UP_COUNT:]) for name, each in timer.durations_s.items()}
    return times_s | {"detect": detection_s * _DETECTOR_RUNS_PER_S / FULL_RATE_FPS}
