"""Opens a gimbal's transport, and exchanges messages synchronously without a ProtocolSession."""

import contextlib
import time

from firmware_app.errors import FollowcamError
from firmware_app.gimbal.protocol import BITS_PER_BYTE, Command, Pose, Protocol
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.gimbal.transports.base import PORT_ERRORS, Transport
from firmware_app.gimbal.transports.network import TcpTransport, UdpTransport
from firmware_app.gimbal.transports.pwm import PwmTransport
from firmware_app.gimbal.transports.serial_port import SerialTransport
from firmware_app.gimbal.transports.uvc import UvcTransport


def open_port(settings: GimbalSettings, exclusive: bool = True) -> Transport:
    """Opens the transport for `settings`. `exclusive` locks a serial port."""
    name = settings.port
    options = settings.options
    match settings.transport:
        case "udp":
            return UdpTransport(name, settings.build_protocol())
        case "tcp":
            return TcpTransport(name, settings.build_protocol())
        case "onvif":  # imported on demand, since `requests` is slow to load
            from firmware_app.gimbal.transports.onvif import OnvifTransport

            return OnvifTransport(name, options.username, options.password)
        case "i2c":
            from firmware_app.gimbal.transports.i2c import I2cTransport

            return I2cTransport(name, options.address)
        case "pwm":
            return PwmTransport(name)
        case "uvc":
            return UvcTransport(name)
    return SerialTransport(name, settings.traits.baud, exclusive)


def send_message(port: Transport, protocol: Protocol, message: bytes, baud: int) -> list[Pose]:
    """Writes each packet and waits for its reply. Returns the poses received."""
    poses = []
    for packet in protocol.packets(message):
        port.write(packet)
        time.sleep(0.03 + (len(packet) + protocol.reply_bytes(packet)) * BITS_PER_BYTE / baud)
        poses += protocol.parse_replies(port.read())
    return poses


def query_pose(port: Transport, protocol: Protocol, baud: int) -> Pose | None:
    """Polls once. Returns the latest pose received, or None."""
    poses = []
    for query in protocol.queries():
        poses += send_message(port, protocol, query, baud)
    time.sleep(protocol.reply_wait_s)
    poses += protocol.parse_replies(port.read())
    return poses[-1] if poses else None


def stop_and_release(port: Transport, protocol: Protocol, baud: int) -> None:
    """Sends three stops, since one may be lost, and releases control of the gimbal."""
    try:
        for _ in range(3):
            send_message(port, protocol, protocol.stop(), baud)
        send_message(port, protocol, protocol.release(), baud)
    finally:  # an earlier request's error must not abandon a stop that is queued
        port.flush()


def stop_gimbal(settings: GimbalSettings) -> None:
    """Stops the gimbal without the daemon. A position gimbal gets its own pose as its goal."""
    protocol = settings.build_protocol()
    baud = settings.traits.baud
    # Not exclusive: a hung daemon may still hold the lock.
    with contextlib.closing(open_port(settings, exclusive=False)) as port:
        try:
            stop_and_release(port, protocol, baud)
            if protocol.traits.drive == "position" and (pose := query_pose(port, protocol, baud)):
                send_message(port, protocol, protocol.move(Command(*pose)), baud)
        except PORT_ERRORS as error:
            raise FollowcamError(
                f"Cannot write to gimbal.port {settings.port_name}: {error}. Check the cable."
            ) from error
