"""`followcam setup`: prompts for a minimal settings file, writes it, and checks it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firmware_app.cli import daemon, operate, options
from firmware_app.errors import FollowcamError

if TYPE_CHECKING:
    from firmware_app.diagnostics.devices import DeviceInfo

_PROFILE_DESCRIPTIONS = {
    "presenter": "film a speaker",
    "visitor": "watch a pet or a door",
    "robot": "steer",
}
_PROFILE_CHOICE = options.create_choice(*_PROFILE_DESCRIPTIONS)
_HFOV_DEG_BY_SENSOR = {"imx708": 66, "imx708_wide": 102}


def _prompt_value(
    question: str, option_value: Any, default: Any = None, **prompt_options: Any
) -> Any:
    """Return `option_value` if it is set, `default` with --yes, and otherwise prompt."""
    if option_value is not None:
        return option_value
    if not click.get_current_context().params["yes"]:
        if isinstance(default, bool):
            return click.confirm(question, default)
        return click.prompt(question, default, **prompt_options)
    if default is None:
        raise FollowcamError(f"--yes has no default for {question!r}. Give its flag; see --help.")
    return default


def _prompt_device(question: str, option_value: str | None, devices: list["DeviceInfo"]) -> str:
    """Return `option_value` if it is set, or prompt for one of `devices` or any other address."""
    if option_value is None:
        for number, device in enumerate(devices, 1):
            click.echo(f"  {number}. {device.address} ({device.name})")
        addresses = {str(number): device.address for number, device in enumerate(devices, 1)}
        option_value = _prompt_value(question, None, "1" if devices else None).strip()
        option_value = addresses.get(option_value, option_value)
    return str(option_value)


def _configure_onvif(
    address: str, username: str | None, password: str | None
) -> tuple[str, dict[str, Any]]:
    """Log in to an ONVIF camera, and return its stream URI and its `gimbal` section."""
    from firmware_app.gimbal.transports.soap import OnvifCamera

    username = _prompt_value("Its ONVIF user name", username, "admin")
    password = _prompt_value("Its password", password, "", hide_input=True, show_default=False)
    credentials: dict[str, Any] = {"username": username, "password": password}
    camera = OnvifCamera(address, **credentials)
    stream_uri = camera.get_stream_uri()
    camera.close()
    return stream_uri, {"protocol": "onvif", "port": address, "options": credentials}


def _configure_gimbal(
    source: str, protocol: str | None, port: str | None, sony: bool | None
) -> dict[str, Any]:
    """Prompt for the protocol and port, and return the `gimbal` section."""
    from firmware_app.camera.settings import classify_source, extract_host
    from firmware_app.diagnostics.devices import DeviceInfo, list_ports
    from firmware_app.gimbal.gpio_header import find_header_port
    from firmware_app.gimbal.registry import BUILT_IN_PROTOCOLS, DIGITAL, load_protocol_class

    ports = list_ports()
    if protocol is None:
        for device in ports:
            click.echo(f"  Found {device.address} ({device.name})")
        click.echo(f"  With no motors, say {DIGITAL}. Or: {', '.join(BUILT_IN_PROTOCOLS)}.")
    protocol = _prompt_value("Which kind of head?", protocol, DIGITAL).strip().lower()
    if protocol == DIGITAL:
        return {"protocol": DIGITAL}
    protocol_class = load_protocol_class(protocol)
    gimbal = dict[str, Any](protocol=protocol)
    if protocol_class.transport == "uvc":
        candidates = [DeviceInfo(source, "the camera itself")]
    elif protocol_class.default_port:
        default_port = find_header_port(protocol_class.transport) or protocol_class.default_port
        candidates = [DeviceInfo(default_port, "the default")]
    else:
        candidates = [each for each in ports if each.protocol not in ("pca9685", "pwm")]
        candidates.sort(key=lambda each: each.protocol != protocol)
        if classify_source(source) == "url" and protocol in ("visca", "siyi"):
            host = re.sub(r":\d*$", "", extract_host(source.partition("://")[2]))
            candidates.insert(0, DeviceInfo(f"udp://{host}", "the camera itself"))
    question = "Where is the head? A number, a port or an address"
    gimbal["port"] = _prompt_device(question, port, candidates)
    is_visca_over_udp = protocol == "visca" and gimbal["port"].startswith("udp")
    if is_visca_over_udp and _prompt_value("Is it made by Sony?", sony, False):
        gimbal["options"] = {"framing": "sony"}
    return gimbal


def _choose_size(source: str, gimbal: dict[str, Any], profile: str) -> dict[str, int]:
    """The `camera` settings for a local camera whose default of full HD is too much to process."""
    from firmware_app.camera.settings import classify_source

    kind, has_motors = classify_source(source), gimbal["protocol"] != "digital"
    if kind not in ("device", "rpicam", "jetson") or (has_motors and profile == "robot"):
        return {}
    from firmware_app.diagnostics.benchmark import choose_camera_size
    from firmware_app.diagnostics.workloads import CAMERA_SIZES_PX, Workload

    click.echo("Timing this machine, to choose the image size.")
    width_px, height_px = size_px = choose_camera_size(Workload("mjpeg", has_motors, True))
    if size_px == CAMERA_SIZES_PX[0]:
        return {}
    # A ribbon camera keeps its sensor's aspect ratio.
    return {"width": width_px} | ({"height": height_px} if kind == "device" else {})


def _write_settings(path: Path, values: dict[str, Any]) -> None:
    import yaml

    from firmware_app.config.section import validate_section
    from firmware_app.files import PRIVATE_FILE_MODE, save_file
    from firmware_app.settings import Settings

    validate_section(Settings, values)
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=1000)
    header = "# followcam's config/followcam.yaml explains every setting.\n"
    save_file(path, (header + text).encode(), PRIVATE_FILE_MODE)


@click.command()
@click.option("--out", type=options.FILE, default="followcam.yaml", help="The settings to write.")
@click.option("--camera", help="A device, an rtsp:// address, or an ONVIF camera's host.")
@click.option("--username", help="An ONVIF camera's user name.")
@click.option("--password", envvar="FOLLOWCAM_PASSWORD", show_envvar=True, help="Its password.")
@click.option("--hfov", type=click.FloatRange(1, 170), help="Horizontal field of view, degrees.")
@click.option("--protocol", help="The head's protocol, or digital for none.")
@click.option("--port", help="The head's port or address.")
@click.option("--sony/--no-sony", default=None, help="Whether VISCA over UDP has Sony's header.")
@click.option("--for", "profile", type=_PROFILE_CHOICE)
@click.option("--calibrate/--no-calibrate", default=None, help="Calibrating moves the head.")
@click.option("--yes", "-y", is_flag=True, help="Ask nothing, and take the defaults.")
@click.pass_context
def setup(context: click.Context, /, out: Path, **flags: Any) -> None:
    """Prompt for settings, write them, and check them. Only chosen devices are opened."""
    from firmware_app.diagnostics.devices import list_cameras

    if out.exists():
        raise FollowcamError(f"{out} already exists. Edit it, or give another name with --out.")
    cameras = list_cameras()
    question = "Which camera? A number, or a network camera's address"
    source = _prompt_device(question, flags["camera"], cameras)
    is_host = re.fullmatch(r"[\w.-]+:\d+|(\d+\.){3}\d+|[\w-]+\.local", source)
    is_local = source.startswith(("rpicam:", "jetson:"))
    if (is_host and not is_local) or re.fullmatch(r"https?://[^/]+(/|/onvif/.*)?", source):
        address = f"http://{source}" if is_host else source
        source, gimbal = _configure_onvif(address, flags["username"], flags["password"])
    else:
        gimbal = _configure_gimbal(source, flags["protocol"], flags["port"], flags["sony"])
        if gimbal["protocol"] == "onvif":
            gimbal = _configure_onvif(gimbal["port"], flags["username"], flags["password"])[1]
    sensor = next((each.name for each in cameras if each.address == source), "")
    question = "Horizontal field of view, zoomed out, in degrees"
    hfov_deg = _prompt_value(question, flags["hfov"], _HFOV_DEG_BY_SENSOR.get(sensor, 62.0))
    descriptions = "; ".join(f"{name}: {text}" for name, text in _PROFILE_DESCRIPTIONS.items())
    question = f"What is it for? ({descriptions})"
    profile = _prompt_value(
        question, flags["profile"], "presenter", type=_PROFILE_CHOICE, show_choices=False
    )
    source = str(Path(source).absolute()) if Path(source).exists() else source
    camera = {"source": source, "hfov_deg": hfov_deg} | _choose_size(source, gimbal, profile)
    _write_settings(out, {"profile": profile, "camera": camera, "gimbal": gimbal})
    click.echo(f"Wrote {out}. Checking it.")
    try:
        context.invoke(operate.doctor, config=out)
    except FollowcamError as error:
        raise FollowcamError(
            f"{error} Fix that, in {out} if necessary, and run `followcam doctor --config {out}`."
        ) from None
    question = "Calibrate now? The head will turn for a minute."
    has_motors = gimbal["protocol"] != "digital"
    if has_motors and _prompt_value(question, flags["calibrate"], not flags["yes"]):
        context.invoke(daemon.calibrate, config=out)
    click.echo(f"Next: followcam run --config {out}")
