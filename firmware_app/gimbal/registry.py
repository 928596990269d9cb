"""Looks up a protocol by name, among the built-in ones and the plug-in entry points."""

from importlib.metadata import EntryPoint, entry_points

from firmware_app.errors import FollowcamError, suggest_names
from firmware_app.gimbal.protocol import Protocol

ENTRY_POINT_GROUP = "followcam.protocols"
DIGITAL = "digital"  # the value of gimbal.protocol when there are no motors
BUILT_IN_PROTOCOLS = {
    "pelco-d": "pelco_d:PelcoD",
    "visca": "visca:Visca",
    "simplebgc": "simplebgc:SimpleBgc",
    "storm32": "storm32:Storm32",
    "mavlink": "mavlink:Mavlink",
    "siyi": "siyi:Siyi",
    "maestro": "maestro:Maestro",
    "feetech": "feetech:Feetech",
    "dynamixel": "dynamixel:Dynamixel",
    "waveshare": "waveshare:Waveshare",
    "firmata": "firmata:Firmata",
    "onvif": "onvif:Onvif",
    "uvc": "uvc:Uvc",
    "uvc-speed": "uvc:UvcSpeed",
    "pca9685": "pca9685:Pca9685",
    "pwm": "pwm:Pwm",
    "pimoroni": "pimoroni:Pimoroni",
}


def load_protocol_class(name: str) -> type[Protocol]:
    """Imports the class of protocol `name`. Raises FollowcamError if there is none."""
    if name in BUILT_IN_PROTOCOLS:
        value = f"firmware_app.gimbal.protocols.{BUILT_IN_PROTOCOLS[name]}"
        entry = EntryPoint(name, value, ENTRY_POINT_GROUP)
    else:
        plugins = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
        if name not in plugins:
            advice = suggest_names(name, [*BUILT_IN_PROTOCOLS, DIGITAL, *plugins])
            raise FollowcamError(f"There is no such protocol. {advice}")
        entry = plugins[name]
    protocol_class: type[Protocol] = entry.load()
    return protocol_class
