"""Commands that drive a gimbal: `run`, `stop`, `calibrate` and `demo`."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from firmware_app.cli import options
from firmware_app.errors import FollowcamError

if TYPE_CHECKING:
    from firmware_app.estimation.calibration.calibrator import Calibrator
    from firmware_app.service.daemon import Daemon

_DEVICE_TIMEOUT_S = 8.0
_DEMO_DURATION_S = 20.0


@click.command()
@options.config
def run(config: Path) -> None:
    """Follow the subject until stopped. SIGHUP reloads the settings."""
    from firmware_app.service.supervisor import Supervisor
    from firmware_app.settings import load_settings

    Supervisor(partial(load_settings, config)).run()


@click.command()
@options.config
def stop(config: Path) -> None:
    """Stop the head, and exit."""
    from firmware_app.config.reader import ConfigFile
    from firmware_app.gimbal.port import stop_gimbal
    from firmware_app.gimbal.registry import DIGITAL
    from firmware_app.gimbal.settings import GimbalSettings

    file = ConfigFile(config)
    if "gimbal" not in file.values:
        click.echo(f"{config} has no gimbal section, so there is no head to stop.")
        return
    # An error elsewhere in the file must not prevent the gimbal from stopping.
    if isinstance(section := file.values["gimbal"], dict):
        file.values["gimbal"] = {
            key: section[key] for key in ("protocol", "port", "baud", "options") if key in section
        }
    if (gimbal := file.read(GimbalSettings, "gimbal")).protocol != DIGITAL:
        stop_gimbal(gimbal)


class _CalibrationMonitor:
    """Starts a calibration once the devices are ready. A call returns True once it is saved."""

    def __init__(self) -> None:
        self.calibrator: Calibrator | None = None
        self._started_s: float | None = None
        self._is_requested = False

    def __call__(self, daemon: "Daemon") -> bool:
        from firmware_app.framing.commands import OperatorCommand, QueuedCommand

        loop = daemon.loop
        status = daemon.loop.hub.latest.status
        self._started_s = self._started_s or time.monotonic()
        if self._is_requested and loop.pipeline and (motors := loop.pipeline.motors):
            result = motors.calibrator.result if motors.calibrator else None
            is_saved = result is not None and loop.builder.calibrations.is_saved(result)
            if fault := motors.calibration_error or (
                result and loop.builder.calibrations.save_fault
            ):
                raise FollowcamError(f"{fault} Nothing was saved.")
            self.calibrator = motors.calibrator if is_saved else None
            return is_saved
        if status.frame_count > 10 and daemon.link and daemon.link.is_ready:
            loop.hub.submit_command(QueuedCommand(OperatorCommand(do="calibrate")))
            self._is_requested = True
        elif time.monotonic() - self._started_s > _DEVICE_TIMEOUT_S:
            faults = [status.faults.get(component) for component in ("camera", "port", "processor")]
            if any(faults):
                raise FollowcamError(" ".join(filter(None, faults)))
        return False


@click.command()
@options.config
def calibrate(config: Path) -> None:
    """Measure the head and camera, in under a minute. Point it at a static, textured scene."""
    from firmware_app.service.supervisor import Supervisor
    from firmware_app.settings import Settings, load_settings

    settings = load_settings(config)
    if settings.gimbal is None:
        raise FollowcamError(
            f"{config} has no gimbal section, so there is no head to calibrate. Add one."
        )
    if settings.motors is None:
        raise FollowcamError("A digital head needs no calibration. Continue with `followcam run`.")
    devices = {
        "camera": settings.effective_camera,
        "gimbal": settings.gimbal,
        "state_dir": settings.state_dir,
    }
    monitor = _CalibrationMonitor()
    minimal_settings = Settings.model_validate(
        devices | {key: {"enabled": False} for key in ("web", "detector")}
    )
    Supervisor(lambda _: minimal_settings).run(monitor)
    if not (monitor.calibrator and monitor.calibrator.result):
        raise FollowcamError("Calibration was interrupted. Nothing was saved.")

    from firmware_app.evaluation.plots import plot_calibration

    plot = settings.state_dir / "calibration.png"
    recordings = [monitor.calibrator.get_recording(axis) for axis in (0, 1)]
    plot_calibration(plot, monitor.calibrator.result, recordings)
    click.echo(f"Saved {plot.with_suffix('.json')}, with a plot in {plot}.")


@click.command()
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    help="[default: 20 s of video, and on a terminal it then continues until Ctrl-C]",
)
@click.option(
    "--video", type=options.EXISTING_PATH, help="Steer a virtual camera inside this video."
)
@click.option("--class", "label", help="The class to follow in --video.  [default: person]")
@options.box
@click.option("--protocol", help="The protocol to simulate, or digital.  [default: visca]")
@click.option("--over", type=click.Choice(["udp", "tcp", "sony"]), help="The network transport.")
@click.option("--config", "-c", type=options.FILE, help="Settings to try, on simulated devices.")
@click.option("--out", type=options.VIDEO_OUTPUT, default="demo.mp4", help="The annotated video.")
@click.option("--port", type=click.IntRange(1, 65535), default=8470, help="The web port.")
def demo(
    seconds: float | None,
    video: Path | None,
    label: str | None,
    box: tuple[float, ...] | None,
    protocol: str | None,
    over: str | None,
    config: Path | None,
    out: Path,
    port: int,
) -> None:
    """Run the whole daemon on a simulated camera and head."""
    from firmware_app.settings import Settings, load_settings, override_settings
    from firmware_app.simulation.demo import run_demo

    if video is None and (label or box):
        raise FollowcamError("--class and --box need a video. Add --video FILE.")
    options.check_output_paths(video, out, config)
    if config:
        settings = load_settings(config)
    else:
        settings = Settings() if video else override_settings(Settings(), framing={"shot": "waist"})
    settings = override_settings(settings, target={"class": label, "box": box})
    protocol = protocol or (settings.gimbal.protocol if settings.gimbal else "visca")
    run_until_interrupted = seconds is None and sys.stdout.isatty()
    run_demo(
        settings,
        seconds or _DEMO_DURATION_S,
        run_until_interrupted,
        video,
        protocol,
        over or "",
        out,
        port,
    )
