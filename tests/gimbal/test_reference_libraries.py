"""Compares encoded bytes with what vendor and third-party libraries write to a pty."""

import os
import select
import tty
from types import SimpleNamespace

import pytest

from firmware_app.gimbal.protocol import Command
from tests.gimbal.test_protocols import build_protocol, build_reply


@pytest.fixture
def pty():
    master, slave = os.openpty()
    tty.setraw(slave)

    def read_output():
        data = b""
        while select.select([master], [], [], 0.1)[0]:
            data += os.read(master, 4096)
        return data

    yield SimpleNamespace(path=os.ttyname(slave), read=read_output)
    os.close(master)
    os.close(slave)


def test_pelco_d_matches_pyptzcontroller(pty):
    from ptz_control_lib.ptz_controller import PtzControl

    reference = PtzControl(pty.path)
    reference.connect()
    reference.move("right", 17)
    reference.stop()
    assert (
        pty.read()
        == build_protocol("pelco-d").move(Command(17, 0)) + build_protocol("pelco-d").stop()
    )


def test_visca_matches_pyvisca(pty):
    from pyvisca.visca import PTZ

    PTZ(pty.path).right_down(7, 4)
    assert build_protocol("visca").move(Command(7, -4)) in pty.read()


def test_firmata_matches_pyfirmata2(pty, monkeypatch):
    import pyfirmata2

    monkeypatch.setattr("pyfirmata2.pyfirmata2.BOARD_SETUP_WAIT_TIME", 0)
    arduino = pyfirmata2.Arduino(pty.path)
    protocol = build_protocol("firmata")
    pty.read()
    arduino.servo_config(2, angle=1605)
    arduino.servo_config(3, angle=1290)
    pan, tilt = (protocol.move(Command(10, -20))[offset : offset + 3] for offset in (0, 3))
    assert pty.read() == protocol.greeting()[0] + pan + protocol.greeting()[1] + tilt
    arduino.exit()
    arduino.exit = list  # or it would write again when collected


def test_dynamixel_matches_vendor_sdk(pty):
    import dynamixel_sdk as sdk

    port = sdk.PortHandler(pty.path)
    port.openPort()
    sdk.PacketHandler(2.0).syncWriteTxOnly(port, 116, 4, [1, 0, 6, 0, 0, 2, 0, 9, 0, 0], 10)
    assert pty.read() == build_protocol("dynamixel").move(Command(45, 22.5))
    sdk.PacketHandler(2.0).syncWriteTxOnly(port, 116, 4, [1, 0, 6, 0, 0, 2, 0, 9, 0, 0], 10)
    sdk.PacketHandler(2.0).syncWriteTxOnly(port, 64, 1, [1, 1, 2, 1], 4)
    protocol = build_protocol("dynamixel")
    # Torque is off, so the init sequence holds this pose.
    protocol.parse_replies(build_reply("dynamixel", (45, 22.5)))
    assert [pty.read()] == protocol.greeting()


@pytest.mark.parametrize(
    ("series", "handler", "goals"), [("sts", "sms_sts", (2560, 1792)), ("scs", "scscl", (666, 435))]
)
def test_feetech_matches_vendor_sdk(pty, series, handler, goals):
    import scservo_sdk as sdk

    port = sdk.PortHandler(pty.path)
    port.openPort()
    servos = getattr(sdk, handler)(port)
    data = [
        byte
        for i, goal in enumerate(goals, 1)
        for byte in (i, servos.scs_lobyte(goal), servos.scs_hibyte(goal))
    ]
    servos.syncWriteTxOnly(42, 2, data, 6)
    servos.syncWriteTxOnly(40, 1, [1, 1, 2, 1], 4)
    assert pty.read() == build_protocol("feetech", series=series).move(Command(45, -22.5))
