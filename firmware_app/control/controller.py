"""Computes a gimbal's pan, tilt and zoom commands from its state, the setpoint and the mode."""

import math
from functools import partial

from firmware_app.control.axis_controller import AxisController, ControlGains
from firmware_app.control.loss_recovery import ScanPattern, SubjectExit
from firmware_app.control.modes import NUDGE_VIEWS_PER_S, Mode, ModeMachine, Setpoint
from firmware_app.control.safety import SafetyMonitor
from firmware_app.control.settings import Preset
from firmware_app.control.shot import Shot
from firmware_app.control.zoom_control import (
    ZoomOutSequence,
    compute_factor_direction,
    compute_max_zoom_in,
    compute_size_direction,
)
from firmware_app.estimation.state import GimbalState
from firmware_app.geometry import Box, Pair, clamp
from firmware_app.gimbal.protocol import Command, wrap_angle_deg
from firmware_app.gimbal.protocol_session import COMMAND_TTL_S
from firmware_app.gimbal.settings import GimbalSettings

_PROBE_SPEED = 0.3  # fraction of a nudge's
_GOAL_DEG_S = 40.0
_UNCERTAIN_POSE_DEG_S = 25.0
_UNCERTAIN_ZOOM_DEG_S = 15.0
_RELOCALIZE_AFTER_S = 3.0
_RELOCALIZE_FOVS = 1.4  # the scan's extent to each side
_INTERRUPT_SHOT_AFTER_S = 15.0  # of pose uncertainty, before a zoomed shot is widened
_AT_LIMIT_DEG = 2.0
_WIDEN_AFTER_LOSS_S = 1.0


class Controller:
    """Runs an axis controller for each of pan and tilt, and a bang-bang controller for zoom."""

    def __init__(
        self,
        state: GimbalState,
        modes: ModeMachine,
        safety: SafetyMonitor,
        gimbal: GimbalSettings,
        view: Box,
        tightness: float,
        controls_zoom: bool,
    ) -> None:
        """`view` is the part of the image that is output when the pointing error is zero."""
        self._modes = modes
        self._safety = safety
        self._traits = gimbal.traits
        self._view = view
        self._controls_zoom = controls_zoom
        self._gains = ControlGains.from_tightness(tightness, gimbal.max_speed_deg_s)
        if not state.is_calibrated:
            self._gains = self._gains.limit_for_uncalibrated(is_model_unknown=False)
        self._axes = [
            AxisController(limits_deg, self._traits.step_deg, self._gains)
            for limits_deg in gimbal.limits_deg
        ]
        self.error_deg: Pair | None = None  # of the subject from its setpoint
        self._relocalization_scan: ScanPattern | None = None
        self._exit: SubjectExit | None = None
        self._zoom_out = ZoomOutSequence()
        self._command: Command | None = None
        self._zoom_factor = state.zoom.factor
        self._operator_zoom: float | None = None  # to restore after a zone's preset
        self._command_s = -math.inf
        self._frame_period_s = 1 / 30

    def find_axis_at_limit(self, state: GimbalState) -> str | None:
        for name, controller, axis in zip(("pan", "tilt"), self._axes, state.axes, strict=True):
            low, high = axis.narrow_limits(controller.limits_deg)
            clearance_deg = min(axis.pose_deg - low, high - axis.pose_deg)
            if high - low > 2 * _AT_LIMIT_DEG and clearance_deg < _AT_LIMIT_DEG:
                return name
        return None

    def cancel_sequences(self) -> None:
        """After an operator's command, which overrides any scan or zoom in progress."""
        self._relocalization_scan = None
        self._operator_zoom = None
        self._exit = None
        if self._modes.is_paused:
            self._zoom_out = ZoomOutSequence()

    def reset_subject(self) -> None:
        for controller in self._axes:
            controller.reset_subject()

    def update_setpoint(self, state: GimbalState, setpoint: Setpoint) -> None:
        """Feed the subject's pointing error in a new frame to the axis controllers."""
        view = self._view
        lens = state.lens
        self._frame_period_s += 0.1 * (setpoint.dt_s - self._frame_period_s)
        if abs(math.log(state.zoom.factor / self._zoom_factor)) > 0.2:
            self.reset_subject()  # its history was measured with the wrong field of view
        self._zoom_factor = state.zoom.factor
        self.error_deg = goal_errors_deg = None
        if self._modes.setpoint.shot and not setpoint.shot:
            self._exit = self._locate_exit(state, setpoint) if setpoint.may_return else None
        if self._exit and setpoint.idle_preset and setpoint.time_s < self._exit.until_s:
            idle_preset = self._include_exit(state, setpoint.idle_preset, self._exit)
            setpoint = setpoint._replace(idle_preset=idle_preset)
        self._modes.update_setpoint(setpoint, partial(self._plan_search, state))
        if shot := setpoint.shot:
            self.error_deg = state.mounting.to_gimbal(*shot.compute_error_deg(lens, view))
            zone_x, zone_y = shot.compute_dead_zones(view.h)
            dead_zones = zone_x * view.w / lens.width_px, zone_y * view.h / lens.height_px
            bands_deg = self._compute_dead_bands_deg(state, shot)
            pan_deg, tilt_deg = (
                each.apply_dead_band(axis, error_deg, band_deg, setpoint.dt_s)
                for each, axis, error_deg, band_deg in zip(
                    self._axes, state.axes, self.error_deg, bands_deg, strict=True
                )
            )
            goal_errors_deg = pan_deg, tilt_deg
            for index, (controller, axis) in enumerate(zip(self._axes, state.axes, strict=True)):
                dead_zone = dead_zones[index ^ state.mounting.swapped]
                controller.observe_error(axis, setpoint.time_s, goal_errors_deg[index], dead_zone)
        self._safety.errors_deg = None if setpoint.zone_preset else goal_errors_deg

    def _compute_dead_bands_deg(self, state: GimbalState, shot: Shot) -> list[Pair]:
        """For each axis, in the shot's final view, which is narrower while the lens zooms in."""
        view = self._view
        scale = min((shot.height_px or view.h) / view.h, 1) if self._traits.zooms else 1
        deg_per_px = scale * state.lens.fov_deg[0] / state.lens.width_px
        (left, right), (up, down) = shot.compute_dead_bands(*(deg_per_px * px for px in view.size))
        corners = state.mounting.to_gimbal(-left, -down), state.mounting.to_gimbal(right, up)
        return [(-min(each), max(each)) for each in zip(*corners, strict=True)]

    def has_command_expired(self, now_s: float) -> bool:
        return now_s - self._command_s > COMMAND_TTL_S

    def compute_command(self, state: GimbalState, now_s: float, probe: int) -> Command | None:
        """The command to hold until the next frame, or None to stop.

        It changes on every nth frame, to keep within the protocol's rate. `probe` is the direction
        of a test move, or 0.
        """
        frame_s = self._frame_period_s
        period_s = frame_s * max(math.ceil(1 / self._traits.command_hz / frame_s - 0.15), 1)
        if now_s - self._command_s >= period_s - frame_s / 2:
            self._command_s = now_s
            is_ready = state.is_position_known
            self._command = self._run_control(state, now_s, period_s, probe) if is_ready else None
        return self._command

    def stop_axes(self, now_s: float) -> None:
        self._modes.update_mode(now_s, is_inhibited=True)
        self._command = None
        for index, controller in enumerate(self._axes):
            controller.stop()
            self._safety.record_command(index, now_s, 0.0, 0.0)

    @property
    def _is_moving(self) -> bool:
        return any(controller.commanded_deg_s for controller in self._axes)

    def _schedule_gains(self, state: GimbalState) -> list[ControlGains]:
        """Lower gains for each axis while its pose, its model or the zoom is uncertain."""
        gains = self._gains
        if not state.is_confident:  # it may be past a limit; relocalization usually takes under 2 s
            ramp = clamp(state.uncertain_for_s / _RELOCALIZE_AFTER_S, 0.25, 1)
            gains = gains.limit_speed(_UNCERTAIN_POSE_DEG_S * ramp)
        if not state.is_calibrated:
            is_modelled = (axis.is_model_usable and state.has_odometry for axis in state.axes)
            low_gains = gains.limit_for_uncalibrated(is_model_unknown=True)
            return [gains if each else low_gains for each in is_modelled]
        if state.zoom.is_confident or not state.has_odometry or state.axes[0].has_moving_base:
            return [gains, gains]
        # Until the first move has measured the field of view.
        low_gains = gains.limit_for_uncalibrated(is_model_unknown=True)
        return [low_gains.limit_speed(_UNCERTAIN_ZOOM_DEG_S)] * 2

    def _run_control(
        self, state: GimbalState, now_s: float, period_s: float, probe: int
    ) -> Command | None:
        modes = self._modes
        gains = self._schedule_gains(state)
        modes.update_mode(
            now_s,
            is_probing=bool(probe),
            is_moving=self._is_moving,
            plan_relocalization=partial(self._plan_relocalization, state, now_s),
        )
        speeds = self._compute_speeds(state, now_s, period_s, gains, probe)
        if not modes.is_paused:
            speeds = list(map(AxisController.apply_return_speed, self._axes, state.axes, speeds))
        commands = [0.0, 0.0]
        for index in sorted((0, 1), key=lambda each: -abs(speeds[each])):
            controller = self._axes[index]
            axis = state.axes[index]
            speed = speeds[index]
            has_priority = abs(speed) > abs(speeds[1 - index])
            is_allowed = self._safety.is_axis_allowed(index, now_s, has_priority)
            if (is_allowed or not state.has_odometry) and (speed or not modes.is_paused):
                commands[index] = controller.compute_command(axis, speed, period_s, gains[index])
            else:
                controller.stop()
                commands[index] = 0 if axis.model.codes else axis.command
            self._safety.record_command(
                index, now_s, controller.commanded_deg_s, axis.disturbance_deg_s
            )
        is_nudging = modes.mode is Mode.NUDGE
        zoom = modes.nudge.zoom * (not probe) if is_nudging else self._compute_zoom(state)
        # A position gimbal gets no goal until it has to move, since the first might cause a jump.
        is_moving = self._is_moving or (zoom and self._traits.zooms)
        is_needed = self._traits.drive == "speed" or self._command or is_moving
        return Command(commands[0], commands[1], zoom) if is_needed else None

    def _compute_speeds(
        self,
        state: GimbalState,
        now_s: float,
        period_s: float,
        gains: list[ControlGains],
        probe: int,
    ) -> list[float]:
        """The desired speed of each axis in the present mode, in image degrees a second."""
        modes = self._modes
        axes = list(zip(self._axes, state.axes, gains, strict=True))
        if modes.mode is Mode.NUDGE:
            pan, tilt = state.mounting.to_gimbal(*((0, 0) if probe else modes.nudge[:2]))
            fractions = pan + probe * _PROBE_SPEED, tilt
            return [each * NUDGE_VIEWS_PER_S * state.lens.fov_deg[0] for each in fractions]
        if modes.mode is Mode.FOLLOW:
            return [
                each.compute_follow_speed(axis, now_s, period_s, gain) for each, axis, gain in axes
            ]
        if modes.mode is Mode.COAST:
            coast_s = modes.loss.coast_s
            return [
                each.compute_coast_speed(axis, coast_s, period_s, gain) for each, axis, gain in axes
            ]
        if modes.goal is None:
            return [0.0, 0.0]
        goal_deg = modes.goal.pan_deg, modes.goal.tilt_deg
        if math.isinf(self._axes[0].limits_deg[0]):  # endless pan takes the shorter direction
            pan_deg = state.pose.pan_deg
            goal_deg = pan_deg + wrap_angle_deg(goal_deg[0] - pan_deg), goal_deg[1]
        return [
            clamp(each.compute_approach_speed(axis, deg, period_s, gain), -_GOAL_DEG_S, _GOAL_DEG_S)
            for (each, axis, gain), deg in zip(axes, goal_deg, strict=True)
        ]

    def _locate_exit(self, state: GimbalState, setpoint: Setpoint) -> SubjectExit | None:
        """Where the subject of the previous setpoint was. A moving base invalidates that."""
        shot = self._modes.setpoint.shot
        if not (shot and self._modes.loss.watch_exit_s) or state.axes[0].has_moving_base:
            return None
        until_s = setpoint.time_s + self._modes.loss.watch_exit_s
        return SubjectExit(state.compute_direction_deg(shot.point_px), until_s)

    def _include_exit(self, state: GimbalState, idle: Preset, subject_exit: SubjectExit) -> Preset:
        """For the present field of view, so that the exit stays in it while the lens zooms."""
        pan_deg, tilt_deg = map(abs, state.mounting.to_gimbal(*state.lens.fov_deg))
        is_endless = math.isinf(self._axes[0].limits_deg[0])
        return subject_exit.shift_preset(idle, (pan_deg, tilt_deg), is_endless)

    def _plan_search(self, state: GimbalState) -> ScanPattern | None:
        """A scan that starts in the direction in which the subject left. It needs a calibration."""
        if not state.is_calibrated:
            return None
        low_deg, high_deg = self._axes[0].limits_deg
        if self._exit and not low_deg < self._exit.direction_deg[0] < high_deg:
            return None  # they left past a pan limit, so a scan would only turn away from them
        subject = self._axes[0].subject
        heading = -state.pose.pan_deg
        if subject.history:
            heading = sum(subject.estimate_last_motion()) - state.axes[0].observed_deg
        return self._create_scan(state, heading, self._axes[0].limits_deg)

    def _create_scan(self, state: GimbalState, heading: float, limits_deg: Pair) -> ScanPattern:
        fov_deg = state.widest_lens.fov_deg[state.mounting.swapped]
        return ScanPattern(state.pose, heading, fov_deg, limits_deg, self._modes.loss.pause_s)

    def _plan_relocalization(self, state: GimbalState, now_s: float) -> Preset | None:
        """The next goal of one scan for a keyframe, while the pose is uncertain."""
        modes = self._modes
        if state.is_confident:
            self._relocalization_scan = None
        elif self._relocalization_scan is None and state.uncertain_for_s > _RELOCALIZE_AFTER_S:
            if not (state.has_odometry and (modes.manual_goal or modes.loss.searches)):
                return None
            radius_deg = _RELOCALIZE_FOVS * state.widest_lens.fov_deg[0]
            pan_deg = state.pose.pan_deg
            limits_deg = state.axes[0].narrow_limits(self._axes[0].limits_deg)
            low, high = (clamp(pan_deg + sign * radius_deg, *limits_deg) for sign in (-1, 1))
            self._relocalization_scan = self._create_scan(state, -pan_deg, (low, high))
        scan = self._relocalization_scan
        if scan is None or scan.is_complete:
            return None
        if self._zoom_out.is_zooming_out(state):  # a wider view may be enough
            return Preset.from_pose(*state.pose)
        return scan.update_goal(now_s, self._is_moving)

    def _compute_zoom(self, state: GimbalState) -> int:
        """The zoom direction: -1 for wide, 1 for narrow, or 0."""
        modes = self._modes
        shot = modes.setpoint.shot
        zoom = state.zoom
        delay_s = state.axes[0].model.delay_s
        if not self._traits.zooms or (modes.is_paused and not modes.manual_goal):
            return 0
        # A shot that controls zoom widens at the next loss anyway, so it is not interrupted.
        if shot and shot.height_px and state.uncertain_for_s < _INTERRUPT_SHOT_AFTER_S:
            self._zoom_out = ZoomOutSequence()
        elif direction := self._zoom_out.update(state):
            return direction
        if modes.goal and modes.goal.zoom:
            if shot and not modes.is_paused:
                self._operator_zoom = self._operator_zoom or zoom.factor
            return compute_factor_direction(zoom, modes.goal.zoom, delay_s)
        if shot and shot.height_px and modes.mode is Mode.FOLLOW:
            speeds = (controller.subject.median_speed_deg_s for controller in self._axes)
            views_per_s = math.hypot(*speeds) / state.lens.fov_deg[0]
            size_error = math.log(self._view.h / shot.height_px)
            image_box = Box(0, 0, *state.lens[:2])
            size_error = min(size_error, compute_max_zoom_in(shot, image_box))
            return compute_size_direction(zoom, size_error, views_per_s, delay_s)
        if self._operator_zoom and not self._controls_zoom:
            direction = compute_factor_direction(zoom, self._operator_zoom, delay_s)
            if zoom.is_settled and direction in (0, zoom.end_stop):
                self._operator_zoom = None
            return direction
        lost_for_s = modes.setpoint.time_s - modes.recovery.lost_s if modes.recovery else math.inf
        is_idle = not (modes.is_paused or shot) and lost_for_s > _WIDEN_AFTER_LOSS_S
        return -(self._controls_zoom and is_idle)
