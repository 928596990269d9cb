"""`followcam demo`: the real daemon, exchanging protocol bytes with a simulated rig."""

import contextlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from firmware_app.camera.files import VideoReader
from firmware_app.config.section import validate_section
from firmware_app.control.settings import CropSettings
from firmware_app.detection.build.builder import build_model, fetch_published_files
from firmware_app.detection.build.download import DownloadError
from firmware_app.detection.build.reid_builder import try_build_embedder
from firmware_app.detection.store import DEFAULT_MODEL, NoModelError, read_card
from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.geometry import Box, Image, get_image_bounds
from firmware_app.gimbal.registry import BUILT_IN_PROTOCOLS, DIGITAL
from firmware_app.images import annotate_image
from firmware_app.media.video_writer import open_video_writer
from firmware_app.service.calibration_store import (
    describe_calibration,
    describe_hardware,
    save_calibration,
)
from firmware_app.service.daemon import Daemon
from firmware_app.service.supervisor import Supervisor
from firmware_app.settings import Settings, apply_changes, override_settings
from firmware_app.simulation.drawing import create_demo_world, draw_street
from firmware_app.simulation.driver import SimulationDriver
from firmware_app.simulation.live import LiveRig
from firmware_app.simulation.rig import GIMBAL_VARIANTS, Rig, RigSpec
from firmware_app.simulation.video_scene import VideoScene
from firmware_app.simulation.world import World
from firmware_app.status import Status
from firmware_app.storage.state import StateDir, load_token
from firmware_app.web.client import ApiClient

_REPORT_INTERVAL_S = 2.0
_VIEWER_TIMEOUT_S = 10.0
_USER_SECTIONS = {"target", "framing", "loss", "presets", "zones", "tracker", "detector"}


def _ensure_model() -> bool:
    """Download and build the default model if it is missing. Return whether it is available."""
    try:
        read_card(DEFAULT_MODEL)
    except NoModelError:
        mirror = os.environ.get("FOLLOWCAM_MIRROR")
        try:
            build_model(DEFAULT_MODEL, fetch_published_files(DEFAULT_MODEL, None, mirror), None)
        except DownloadError:
            click.echo(
                "There is no model and it cannot be downloaded, so the demo starts from a box."
            )
            return False
        click.echo(try_build_embedder(None, mirror))
    return True


class _DemoMonitor:
    """Polled by the supervisor: prints progress, records video, and returns True to stop."""

    def __init__(
        self,
        rig: Rig,
        duration_s: float,
        keep_running: bool,
        write_frame: Callable[[Image, float], None],
    ) -> None:
        self._rig = rig
        self._duration_s = duration_s
        self._write_frame = write_frame
        self._keep_running = keep_running
        self._started_s: float | None = None
        self._is_video_done = False
        self._reported_s = 0.0
        self.sample_count = 0
        self.tracking_count = 0
        self.status = Status()

    def __call__(self, daemon: Daemon) -> bool:
        update = daemon.loop.hub.latest
        if (image := update.output_image) is None or update.capture is None:
            return False
        self._started_s = self._started_s or time.monotonic()
        self.status = update.status
        elapsed_s = time.monotonic() - self._started_s
        has_ended = getattr(self._rig.scene, "ended", False)
        if elapsed_s >= self._duration_s:
            has_viewer = time.monotonic() - daemon.loop.hub.objects_requested_s < _VIEWER_TIMEOUT_S
            if (keep_running := self._keep_running or has_viewer) and not self._is_video_done:
                click.echo("The video is done. The page stays up until you press Ctrl-C.")
            self._is_video_done = True
            return has_ended or not keep_running
        state = self.status.state
        box = self.status.box
        self.sample_count += 1
        self.tracking_count += state == "tracking"
        box = box if state != "searching" else None
        if box:
            box = box.to_relative(update.output_geometry[0]).to_absolute(get_image_bounds(image))
        caption = f"zoom {self.status.actuator.zoom:.1f}"
        self._write_frame(annotate_image(image, state, box, caption), update.capture.time_s)
        if elapsed_s - self._reported_s >= _REPORT_INTERVAL_S:
            self._reported_s += _REPORT_INTERVAL_S
            pose = "pan {:+6.1f}  tilt {:+5.1f}".format(*self.status.actuator.pose_deg or ())
            click.echo(f"{elapsed_s:5.0f} s  {state:<11} {pose}  {caption}")
        return has_ended


def _prepare_target(rig: Rig, settings: Settings, has_motors: bool) -> dict[str, Any]:
    """Return overrides for the `target` settings. With motors, point the rig at `target.box`."""
    scene = rig.scene
    target = settings.target
    if not isinstance(scene, VideoScene):
        if _ensure_model():
            return {"class": "person"}
        return {"box": scene.get_subject_box(rig.view, 0)}
    if target.box:
        if has_motors:
            rig.mechanics.set_orientation(scene.to_direction_deg(Box(*target.box).centre))
        return {"box": scene.project_box(rig.view, Box(*target.box))}
    if _ensure_model() or target.identity:
        return {"class": target.classes or "person"}
    return {"box": Box(0, 0, *scene.size_px).scale_by(0.3)}


def _create_rig(protocol: str, over: str, video: VideoReader | None) -> tuple[Rig, dict[str, Any]]:
    """Return a rig and its `gimbal` settings. For the digital head, the motors are never driven."""
    if protocol not in (protocols := [*BUILT_IN_PROTOCOLS, DIGITAL]):
        raise FollowcamError(
            f"There is no simulated {protocol} head. {suggest_names(protocol, protocols)}"
        )
    if over and (protocol, over) not in GIMBAL_VARIANTS:
        raise FollowcamError(
            f"--over {over} does not apply to {protocol}. Omit it: it is for visca, "
            "or as udp for siyi."
        )
    is_digital = protocol == DIGITAL
    gimbal = dict[str, Any](protocol=protocol)
    spec = (
        RigSpec(size_px=(1280, 720))
        if is_digital
        else RigSpec(protocol, silent=protocol == "pelco-d", over=over)
    )
    if video is None:
        return Rig(spec, create_demo_world()), gimbal
    scene = VideoScene(video, is_full_frame=is_digital)
    spec = replace(spec, size_px=scene.size_px, hfov_deg=scene.hfov_deg, silent=False)
    pan_deg, tilt_deg = scene.max_angles_deg
    limits = {"pan_limits_deg": (-pan_deg, pan_deg), "tilt_limits_deg": (-tilt_deg, tilt_deg)}
    return Rig(spec, scene), gimbal | limits


def _calibrate_gimbal(spec: RigSpec, settings: Settings) -> None:
    click.echo(
        f"Calibrating a simulated {spec.protocol} head on a fast clock. "
        "The first run also compiles the tracker."
    )
    rig = Rig(spec, World(draw_street()))
    calibration = SimulationDriver(rig).calibrate()
    click.echo("\n".join(describe_calibration(calibration)))
    hardware = describe_hardware(settings, spec.size_px)
    save_calibration(StateDir(settings.state_dir).calibration, calibration, hardware)


def run_demo(
    user_settings: Settings,
    duration_s: float,
    keep_running: bool,
    video: Path | None,
    protocol: str,
    over: str,
    output_path: Path,
    web_port: int,
) -> None:
    """Run the demo. Any `user_settings` that name a device, server or directory are ignored."""
    rig, gimbal = _create_rig(protocol, over, VideoReader(video) if video else None)
    rig.scene_start_s = math.inf
    if video is None:  # any target.box or target.identity refers to a different scene
        target = user_settings.target.model_copy(update={"box": None, "identity": None})
        user_settings = user_settings.model_copy(update={"target": target})
    target_changes = _prepare_target(rig, user_settings, protocol != DIGITAL)
    user_settings = override_settings(user_settings, target=target_changes)
    with (
        tempfile.TemporaryDirectory() as state_directory,
        contextlib.closing(LiveRig(rig)) as live,
        open_video_writer(output_path, 20) as write_frame,
    ):
        sections: dict[str, Any] = {
            "camera": {"source": "simulated", "hfov_deg": rig.spec.hfov_deg},
            "gimbal": rig.spec.to_gimbal_settings(live.port) | gimbal,
            "web": {"port": web_port},
            "state_dir": state_directory,
            "output": user_settings.output.model_dump(include=set(CropSettings.model_fields)),
        }
        sections |= user_settings.model_dump(
            include=_USER_SECTIONS, exclude_unset=True, exclude_none=True, by_alias=True
        )
        settings = validate_section(Settings, sections)
        if settings.motors:
            _calibrate_gimbal(rig.spec, settings)
        load_token(settings.state_dir, create=True)
        # Otherwise the server would log the URL a second time.
        logging.getLogger("firmware_app.web.server").setLevel(logging.WARNING)
        click.echo(f"Watch and steer it at {ApiClient(settings.web, settings.state_dir).page_url}")
        monitor = _DemoMonitor(rig, duration_s, keep_running, write_frame)
        Supervisor(
            lambda changes: validate_section(Settings, apply_changes(sections, changes)),
            live.iter_images,
        ).run(monitor)
        if not monitor.sample_count:
            raise click.Abort
    click.echo(f"Tracking {monitor.tracking_count / monitor.sample_count:.0%} of the time.")
    click.echo(
        f"The detector ran on {monitor.status.detector_run_count} of {monitor.status.frame_count} "
        f"frames. The video is {output_path}."
    )
