"""Runs all checks, and defines those of the camera, the CPU and the models."""

import contextlib
import grp
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from firmware_app.association.frames import RegisteredFrame
from firmware_app.association.scheduler import create_request
from firmware_app.camera.files import Frame
from firmware_app.camera.live import LiveCamera
from firmware_app.camera.raw_image import RawImage
from firmware_app.camera.settings import redact_source
from firmware_app.detection.detector import Detector
from firmware_app.detection.embedder import load_embedder
from firmware_app.diagnostics import CheckResult
from firmware_app.diagnostics.devices import list_cameras, list_ports
from firmware_app.diagnostics.gimbal_checks import check_gimbal, check_usb_adapters
from firmware_app.errors import FollowcamError
from firmware_app.estimation.lens import Rotation
from firmware_app.estimation.odometry.visual_odometry import VisualOdometry
from firmware_app.files import PRIVATE_FILE_MODE, save_file
from firmware_app.geometry import get_image_bounds, get_image_size
from firmware_app.gimbal.link import GimbalLink
from firmware_app.gimbal.protocol import Command
from firmware_app.images import to_jpeg
from firmware_app.pipeline_config import create_lens
from firmware_app.service.calibration_store import describe_hardware, load_calibration
from firmware_app.service.warm_up import warm_up
from firmware_app.settings import Settings
from firmware_app.storage.identity_file import load_target_identity
from firmware_app.storage.state import StateDir
from firmware_app.tracking.tracker import Tracker

_CAPTURE_TIMEOUT_S = 15.0
_CAPTURE_FRAME_COUNT = 20
_MAX_CORE_LOAD = 0.8


def run_checks(settings: Settings, snapshot: Path, move: bool) -> Iterator[CheckResult]:
    """Yield each result, and save a frame to `snapshot`. The gimbal moves only with `move`."""
    for kind, devices in (("Camera", list_cameras()), ("Port", list_ports())):
        for device in devices:
            yield CheckResult("found", f"{kind} {device.address} ({device.name})")
        if not devices:
            yield CheckResult("note", f"No local {kind.lower()}s were found.")
    yield from check_usb_adapters()
    yield from _check_groups()
    try:
        load_target_identity(settings.target)
    except FollowcamError as error:
        yield CheckResult("PROBLEM", str(error))
    if settings.motors:
        yield from check_gimbal(settings.motors)
    try:
        with contextlib.closing(LiveCamera(settings.effective_camera)) as camera:
            raw_image, frames = _capture_frames(camera)
            save_file(snapshot, to_jpeg(raw_image.to_bgr()), PRIVATE_FILE_MODE)
            width, height = raw_image.size_px
            fps = (len(frames) - 1) / max(frames[-1].time_s - frames[0].time_s, 1e-3)
            yield CheckResult(
                "ok",
                f"{redact_source(settings.camera.source)} gives {width}x{height} at {fps:.0f} fps. "
                f"Saved a snapshot to {snapshot}.",
            )
            if move and settings.motors:
                yield _check_motion(settings, camera)
        yield check_speed(settings, frames, fps)
        if settings.motors:
            hardware = describe_hardware(settings, raw_image.size_px)
            if load_calibration(StateDir(settings.state_dir).calibration, hardware):
                yield CheckResult("ok", "The calibration matches this hardware.")
            else:
                yield CheckResult("note", "Not calibrated. Run `followcam calibrate`.")
    except FollowcamError as error:
        yield CheckResult("PROBLEM", str(error))
    if settings.detector.enabled:
        yield _check_model(settings)
        yield check_embedder()


def _check_groups() -> Iterator[CheckResult]:
    group_ids = {*os.getgroups(), os.getgid()}
    user_groups = {group.gr_name for group in grp.getgrall() if group.gr_gid in group_ids}
    for name in sorted({"dialout", "video"} - user_groups) if os.geteuid() else ():
        advice = f"Run `sudo usermod -aG {name} $USER` and log in again."
        yield CheckResult("note", f"You are not in the {name} group. {advice}")


def _capture_frames(camera: LiveCamera) -> tuple[RawImage, list[Frame]]:
    """Return the last full-size image, and enough frames to measure the frame rate."""
    camera.start()
    raw_image: RawImage | None = None
    frames: list[Frame] = []
    deadline_s = time.monotonic() + _CAPTURE_TIMEOUT_S
    while (
        len(frames) < _CAPTURE_FRAME_COUNT
        and time.monotonic() < deadline_s
        and not (camera.has_failed or camera.has_ended)
    ):
        if capture := camera.read_capture(0.1):
            raw_image = capture.raw_image
            frames.append(capture.frame)
    if raw_image is None:
        raise FollowcamError(
            camera.fault or "The camera opens but delivers no frames. Check its cable and power."
        )
    return raw_image, frames[len(frames) // 4 :]  # the first frames arrive in a burst


def check_speed(settings: Settings, frames: list[Frame], fps: float) -> CheckResult:
    """Time the tracker and visual odometry on `frames`, and report the CPU load at `fps`."""
    warm_up()
    first_image = frames[0].image
    tracker = Tracker(settings.tracker.preset)
    odometry = VisualOdometry()
    lens = create_lens(settings, get_image_size(first_image))
    tracker.init(first_image, get_image_bounds(first_image).scale_by(0.25))
    start_s = time.perf_counter()
    for image, _ in frames:
        odometry.measure_rotation(image, lens, tracker.update(image)[1], Rotation(0, 0))
    frame_s = (time.perf_counter() - start_s) / len(frames)
    load = frame_s * fps
    summary = f"Tracking takes {frame_s * 1e3:.1f} ms/frame, {load:.0%} of a core at {fps:.0f} fps."
    if load > _MAX_CORE_LOAD:
        advice = "Lower camera.fps, stop other programs, and check cooling and power."
        return CheckResult("PROBLEM", f"{summary} Frames will be dropped. {advice}")
    return CheckResult("ok", summary)


def _check_model(settings: Settings) -> CheckResult:
    """Load the detector, and time one run after a warm-up run."""
    options = settings.detector
    try:
        detector = Detector(options.model, options.runtime, options.precision)
    except FollowcamError as error:
        return CheckResult("PROBLEM", str(error))
    request = create_request(RegisteredFrame(np.zeros((480, 640, 3), np.uint8), 0.0), "acquire")
    detector.process_request(request)
    start_s = time.perf_counter()
    detector.process_request(request)
    run_ms = (time.perf_counter() - start_s) * 1e3
    return CheckResult("ok", f"{detector.description} takes {run_ms:.0f} ms per run on one thread.")


def check_embedder() -> CheckResult:
    """Load the re-identification model, which is optional, and time one embedding."""
    try:
        embedder = load_embedder()
    except FollowcamError as error:
        return CheckResult("PROBLEM", str(error))
    if embedder is None:
        return CheckResult(
            "note",
            "There is no re-identification model, or no onnxruntime to run it, so people are "
            "matched cautiously, by colour only. To add the model, run `followcam model build`, "
            "or for the service `sudo followcam service install`.",
        )
    image = np.zeros((480, 640, 3), np.uint8)
    start_s = time.perf_counter()
    embedder.compute_embedding(image, get_image_bounds(image))
    run_ms = (time.perf_counter() - start_s) * 1e3
    return CheckResult("ok", f"The re-identification model takes {run_ms:.0f} ms per person.")


def _check_motion(settings: Settings, camera: LiveCamera) -> CheckResult:
    """Pan a few degrees right and back, and confirm the rotation by visual odometry."""
    assert settings.motors is not None
    traits = settings.motors.traits
    odometry = VisualOdometry()
    rotation_deg = np.zeros(2)
    max_rotation_deg = 0.0
    with contextlib.closing(GimbalLink(settings.motors)) as link:
        link.start()
        while not (link.is_ready or link.fault):
            time.sleep(0.05)
        if link.fault:
            return CheckResult("PROBLEM", link.fault)
        pan, tilt = link.feedback.pose if link.feedback else (0.0, 0.0)
        code = traits.top_codes[0] // 4
        if code:
            moves = [Command(code, 0), Command(0, 0), Command(-code, 0), Command(0, 0)]
        else:
            moves = [Command(pan + 4, tilt)] * 2 + [Command(pan, tilt)] * 2
        for command, duration_s in zip(moves, (0.4, 0.8) * 2, strict=True):
            deadline_s = time.monotonic() + duration_s
            while time.monotonic() < deadline_s:
                link.send_command(command)
                if capture := camera.read_capture(0.05):
                    frame = capture.frame
                    lens = create_lens(settings, get_image_size(frame.image))
                    rotation = odometry.measure_rotation(frame.image, lens, None, Rotation(0, 0))
                    rotation_deg += rotation[:2] if rotation else 0
                    max_rotation_deg = max(max_rotation_deg, float(np.hypot(*rotation_deg)))
    if max_rotation_deg < 0.5:
        return CheckResult(
            "PROBLEM",
            "The head was commanded to pan, but the image did not move. "
            "Check its power, baud, address and wiring, and aim at a scene with detail.",
        )
    return CheckResult("ok", f"The head rotated the camera by {max_rotation_deg:.1f} degrees.")
