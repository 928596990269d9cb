"""Commands that operate an installation: `ctl`, `doctor` and `service`."""

import json
import secrets
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from firmware_app.cli import options
from firmware_app.errors import FollowcamError

if TYPE_CHECKING:
    from firmware_app.web.client import ApiClient

_NUDGE_DIRECTIONS = {
    "left": {"right": -1},
    "right": {"right": 1},
    "up": {"up": 1},
    "down": {"up": -1},
    "in": {"zoom": 1},
    "out": {"zoom": -1},
}


@click.group()
@options.optional_config
@click.pass_context
def ctl(context: click.Context, config: Path | None) -> None:
    """Control a running daemon."""
    context.obj = config


def _create_client(config: Path | None) -> "ApiClient":
    from firmware_app.settings import Settings, load_settings
    from firmware_app.web.client import ApiClient

    config = config or click.get_current_context().obj
    settings = load_settings(config) if config else Settings()
    return ApiClient(settings.web, settings.state_dir)


def _print_json(config: Path | None, name: str) -> None:
    click.echo(json.dumps(json.loads(_create_client(config).get(name)), indent=1))


@ctl.command()
@options.optional_config
def status(config: Path | None) -> None:
    """Print the daemon's status, as JSON."""
    _print_json(config, "status")


@ctl.command()
@options.optional_config
@click.option("--qr/--no-qr", default=None, help="A QR code too.  [default: on a terminal]")
def url(config: Path | None, qr: bool | None) -> None:
    """Print the URL of the web page, with the token."""
    click.echo(address := _create_client(config).page_url)
    if qr or (qr is None and sys.stdout.isatty()):
        import segno

        segno.make(address, micro=False).terminal(sys.stdout, compact=True)
        if address.startswith(("http://127.", "http://localhost", "http://[::1]")):
            click.echo("Only this machine can open it. For a phone, set web.host to 0.0.0.0.")


@ctl.command()
@options.optional_config
@click.argument("out", type=options.JPEG_OUTPUT, default="snapshot.jpg")
@click.option("--shot", is_flag=True, help="Save the output crop, not the full frame.")
def snapshot(config: Path | None, out: Path, shot: bool) -> None:
    """Save the current frame."""
    from firmware_app.files import PRIVATE_FILE_MODE, save_file

    save_file(
        out, _create_client(config).get("shot.jpg" if shot else "snapshot.jpg"), PRIVATE_FILE_MODE
    )


@ctl.command()
@options.optional_config
@options.box
@click.option("--point", nargs=2, type=float, metavar="X Y", help="The object at this pixel.")
@click.option("--class", "label", help="The next object of this class.")
def follow(
    config: Path | None,
    box: tuple[float, ...] | None,
    point: tuple[float, float] | None,
    label: str | None,
) -> None:
    """Change the target."""
    _create_client(config).post("follow", {"box": box, "point": point, "class": label})


@ctl.command()
@options.optional_config
@click.argument("direction", type=options.create_choice(*_NUDGE_DIRECTIONS))
@click.option("--seconds", type=click.FloatRange(0, 10), default=0.3)
def nudge(config: Path | None, direction: str, seconds: float) -> None:
    """Pan, tilt or zoom briefly. The head then stays paused."""
    client = _create_client(config)
    deadline_s = time.monotonic() + seconds
    fields = {"client": secrets.token_hex(8)}
    while (remaining_s := deadline_s - time.monotonic()) > 0:
        # With `after`, the nudge ends if someone else sends a command.
        fields["after"] = client.post("nudge", {**_NUDGE_DIRECTIONS[direction], **fields})["number"]
        time.sleep(min(remaining_s, 0.15))
    client.post("nudge", fields)


@ctl.command("room")
@options.optional_config
def print_zone_map(config: Path | None) -> None:
    """Print the presets and zones, as JSON."""
    _print_json(config, "room")


@ctl.command("identities")
@options.optional_config
def print_identities(config: Path | None) -> None:
    """Print the names of the saved identities, one per line."""
    for name in json.loads(_create_client(config).get("identities"))["identities"]:
        click.echo(name)


@ctl.command()
@options.optional_config
@click.argument("name")
@click.argument("kind", type=options.create_choice("take", "never", "fixed"))
@click.option("--pan", "pan_deg", nargs=2, type=float, metavar="LEFT RIGHT", help="In degrees.")
@click.option("--tilt", "tilt_deg", nargs=2, type=float, metavar="LOW HIGH", help="In degrees.")
@click.option("--preset", help="The preset of a fixed zone.")
def set_zone(config: Path | None, name: str, **zone: object) -> None:
    """Save a zone: one that allows subjects, excludes them, or switches to a preset."""
    fields = {key: value for key, value in zone.items() if value}
    _create_client(config).post("set-zone", {"name": name, "zone": fields})


def _send_command(action: str, config: Path | None, **fields: str) -> None:
    _create_client(config).post(action, fields)


for _name, _help in {
    "preset": "Go to a preset, and stay paused.",
    "set-preset": "Save this pan, tilt and zoom as a preset.",
    "delete-preset": "Delete a saved preset.",
    "delete-zone": "Delete a saved zone.",
    "save-identity": "Save the subject's appearance under a name.",
    "follow-identity": "Follow a saved identity, and nobody else.",
    "delete-identity": "Delete a saved identity.",
}.items():
    _callback = click.argument("name")(partial(_send_command, _name))
    ctl.command(_name, help=_help)(options.optional_config(_callback))


for _name, _help in {
    "pause": "Hold the head still, across restarts too.",
    "resume": "Resume tracking.",
    "toggle": "Pause, or resume if it is paused.",
    "undo": "Restore the previous subject, within 10 s.",
    "auto": "Choose the subject by class, or by target.identity, again.",
    "home": "Go home, and stay paused.",
    "set-home": "Make this position home.",
    "calibrate": "Measure the head and camera.",
}.items():
    ctl.command(_name, help=_help)(options.optional_config(partial(_send_command, _name)))


@click.command()
@options.optional_config
@click.option(
    "--snapshot",
    "snapshot_path",
    type=options.JPEG_OUTPUT,
    default="doctor.jpg",
    help="Where to save a camera frame.",
)
@click.option("--move", is_flag=True, help="Also pan briefly, and check that the image moves.")
def doctor(config: Path | None, snapshot_path: Path, move: bool) -> None:
    """List cameras and ports, check the configured ones, and report problems."""
    from firmware_app.diagnostics.checks import run_checks
    from firmware_app.settings import Settings, load_settings

    problem_count = 0
    for result in run_checks(load_settings(config) if config else Settings(), snapshot_path, move):
        click.echo(f"{result.level:<8}{result.message}")
        problem_count += result.level == "PROBLEM"
    if problem_count:
        raise FollowcamError(f"Found {problem_count} problem{'s' * (problem_count > 1)}.")


@click.command()
def benchmark() -> None:
    """Time this machine, and say which recipes it can run at full rate. It opens no device."""
    from firmware_app.diagnostics.benchmark import generate_report

    for part in generate_report():
        click.echo(part)


@click.group()
def service() -> None:
    """Run followcam under systemd."""


@service.command()
@options.create_name_option("--name", "camera", "The camera's name: its unit is followcam@NAME.")
@click.option(
    "--config", "-c", type=options.EXISTING_FILE, help="Settings to start from, if it has none yet."
)
@options.darknet_directory
@click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    default="/",
    help="Only write the files, under this directory.",
)
def install(name: str, config: Path | None, directory: Path | None, root: Path) -> None:
    """Set up the user, settings, model, compiled code and unit. Safe to run again."""
    from firmware_app.service.install import install_service

    for line in install_service(name, config, directory, root):
        click.echo(line)
