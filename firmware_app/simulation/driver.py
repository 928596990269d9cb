"""Drives a rig on a simulated clock, through the real protocol session and its bytes."""

from collections.abc import Iterator

from firmware_app.estimation.calibration.calibrator import Calibrator
from firmware_app.estimation.calibration.result import Calibration
from firmware_app.estimation.lens import Lens
from firmware_app.gimbal.protocol import Command, Pose
from firmware_app.gimbal.protocol_session import ProtocolSession
from firmware_app.gimbal.settings import GimbalSettings
from firmware_app.simulation.rig import Exposure, Rig

_TICK_S = 0.004


class SimulationDriver:
    """Steps a rig and its protocol session in fixed ticks. The session is ready on creation."""

    def __init__(self, rig: Rig, gimbal: GimbalSettings | None = None) -> None:
        self.rig = rig
        self.now_s = rig.mechanics.time_s
        self.gimbal = gimbal or GimbalSettings(**rig.spec.to_gimbal_settings())
        rig.firmware.baud = self.gimbal.traits.baud
        self.lens = Lens.from_hfov(*rig.spec.size_px, rig.spec.hfov_deg)
        self.session = ProtocolSession(self.gimbal.build_protocol(), self.gimbal.traits, self.now_s)
        while not self.session.is_ready(self.now_s):
            self._advance_clock()

    def _advance_clock(self) -> Exposure | None:
        for reply in self.rig.exchange_packets(self.session.get_next_packet(self.now_s)):
            self.session.receive_data(reply, self.now_s)
        self.now_s += _TICK_S
        return self.rig.run_until(self.now_s)

    def iter_exposures(self, duration_s: float) -> Iterator[Exposure]:
        """Yield each exposure as it arrives. The clock stops while the caller processes it."""
        until_s = self.now_s + duration_s
        while self.now_s < until_s:
            if exposure := self._advance_clock():
                yield exposure

    def send_command(self, command: Command | None) -> None:
        self.session.set_command(command, self.now_s)

    def calibrate(self) -> Calibration:
        """Run the real calibration routine on the rig, to completion."""
        feedback = self.session.feedback
        start_pose = feedback.pose if feedback else Pose(0, 0)
        calibrator = Calibrator(self.gimbal, self.lens, start_pose, self.gimbal.limits_deg)
        exposures = self.iter_exposures(float("inf"))
        while calibrator.result is None:
            image = self.rig.render_exposure(next(exposures))
            self.send_command(calibrator.process_frame(image, self.now_s, self.now_s))
        return calibrator.result
