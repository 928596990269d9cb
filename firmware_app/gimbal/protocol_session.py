"""Schedules moves, stops, init sequences and polls. No I/O: bytes and times in, bytes out."""

import math
from collections import deque
from typing import NamedTuple

from firmware_app.gimbal.protocol import (
    BITS_PER_BYTE,
    PROBE_POLL_COUNT,
    Command,
    Pose,
    Protocol,
    Traits,
)

COMMAND_TTL_S = 0.35  # the gimbal is stopped when the latest command is older than this
REQUIRED_REPLY_COUNT = 3  # before a position gimbal moves, so that no single reply sets its goal
# A speed is resent in case it was lost. This falls between two frames, to delay no new command.
_RESEND_INTERVAL_S = 0.22
_STOP_INTERVALS_S = (0.08, 0.2, 0.7, 1.5, 3.0)  # between repeats; the last applies indefinitely
_FEEDBACK_TIMEOUT_S = 0.6  # with no position by then, the gimbal is driven open-loop
_REPLY_TIMEOUT_S = 1.5  # with no data for this long, a gimbal that must reply is at fault
_POLL_INTERVAL_S = 0.25
_FAST_POLL_INTERVAL_S = 0.1
_MAX_MISSED_POLLS = 3  # a count, not a duration, so that an interpreter stall does not reach it
_MIN_UNREADY_S = 0.5  # long enough for the control loop to observe the state
_GOAL_TOLERANCE_DEG = 5.0
_ZOOM_TTL_S = 1.0
_ARDUINO_BOOT_S = 2.5
# Limits of the backoff between init sequences while the gimbal is unresponsive:
_MAX_INIT_INTERVAL_S = 5.0
_MAX_UNPOLLED_INIT_INTERVAL_S = 60.0  # where queries may be unsafe
_INTERBYTE_TIMEOUT_S = 0.2
_MAX_DEFERRAL_S = 0.05  # the longest that incoming data may delay a packet
_MAX_TICK_S = 0.03  # any excess between two clock readings is a stall of the caller
_INVALID_POSE_FAULT = (
    "The head reports a position outside its range, so moves are disabled. "
    "Check that it is in position mode, and power-cycle it."
)
_NO_REPLY_FAULT = (
    "The head does not answer, or has just restarted, so moves are disabled. "
    "Check its power supply and cable; `followcam doctor` tries other baud rates."
)
_NO_NETWORK_REPLY_FAULT = (
    "The head does not answer over the network. Check its power, the address and port in "
    "gimbal.port, and whether it needs Sony's header: options: {framing: sony}."
)


class PositionFeedback(NamedTuple):
    """A pose that the gimbal reported, with its arrival time on the monotonic clock."""

    pose: Pose
    time_s: float
    zoom: float | None = None  # 0.0 at the widest, about 1 at the narrowest; None if not reported


class ProtocolSession:
    """The protocol state of one connection, from the opening of the port. Not thread-safe."""

    def __init__(self, protocol: Protocol, traits: Traits, opened_s: float) -> None:
        self._protocol = protocol
        self._traits = traits
        self.feedback: PositionFeedback | None = None
        self._zoom: float | None = None
        self._zoom_s = -math.inf
        self._line_free_s = opened_s
        self._received_s = opened_s
        self._clock_s = opened_s
        self._written_s = opened_s
        self._unread_stall_s = 0.0
        self._packets: deque[bytes] = deque()  # unsent packets of the current message
        self._expected_bytes = 0  # outstanding in the reply to the last packet
        self._reply_duration_s = 0.0  # transmission time of that reply

        self._command: Command | None = None  # None: stop
        self._command_s = -math.inf
        self._sent_command: Command | None = None
        self._sent_s = -math.inf
        self._stop_count = 0
        self._last_move: Command | None = None
        self._resend_s = math.inf

        self._requests: deque[bytes] = deque()
        self._next_request_s = opened_s
        self._polled_s = -math.inf
        self._polls_since_init = 0
        self.schedule_init(opened_s)

        self._is_unresponsive = True
        self._reply_count = 0  # polls that got a pose
        self._missed_polls = 0  # polls since the last pose
        self._requires_replies = protocol.always_answers
        self._was_ready = False
        self._is_goal_unverified = False
        wait_s = traits.boot_s + (_FEEDBACK_TIMEOUT_S if traits.reports else 0.1)
        self._ready_s = opened_s + wait_s
        self._fault_s = opened_s + traits.boot_s + _REPLY_TIMEOUT_S

    def exclude_stall(self, now_s: float) -> float:
        """Returns the duration of the caller's latest stall. Call it at every clock reading.

        That time is excluded from the gimbal's timeouts. Commands expire in real time regardless.
        """
        stall_s = max(now_s - self._clock_s - _MAX_TICK_S, 0)
        self._clock_s = now_s
        self._unread_stall_s += stall_s
        self._ready_s += stall_s
        self._fault_s += stall_s
        self._received_s += stall_s
        self._zoom_s += stall_s
        if stall_s > COMMAND_TTL_S:  # the watchdog has cancelled any zoom
            self._protocol.repeat_zoom()
        return stall_s

    def is_ready(self, now_s: float) -> bool:
        """Whether moves are sent: the gimbal has booted and, if required, reported its pose."""
        return now_s >= self._ready_s and not self._is_awaiting_replies

    def get_fault(self, now_s: float) -> str | None:
        """Returns the current fault message, or None. There is none during the boot timeout."""
        if now_s < self._fault_s and not self._was_ready:
            return None
        protocol = self._protocol
        is_receiving = now_s - self._received_s < _REPLY_TIMEOUT_S
        if is_receiving and protocol.complaint:
            return protocol.complaint
        if is_receiving and protocol.has_invalid_pose and self._is_awaiting_replies:
            return _INVALID_POSE_FAULT
        if self._is_awaiting_replies:
            return _NO_REPLY_FAULT
        is_offline = self._is_unresponsive and not is_receiving
        expects_replies = protocol.is_networked and protocol.always_asked
        return _NO_NETWORK_REPLY_FAULT if expects_replies and is_offline else None

    def schedule_init(self, now_s: float) -> None:
        """Schedules the init sequence now, and resets its backoff."""
        self._next_init_s = now_s
        # Any gimbal may be a booting Arduino, which misses the first init sequence.
        self._init_interval_s = self._traits.boot_s or _ARDUINO_BOOT_S

    def repeat_stop(self) -> None:
        """Shortens the interval between stops, for a gimbal that may still be moving."""
        self._stop_count = min(self._stop_count, 2)

    def set_command(self, command: Command | None, now_s: float) -> None:
        """Replaces the current command. None, or any command while not ready, means stop."""
        if command is not None and self._is_goal_unverified and self.is_ready(now_s):
            self._is_goal_unverified = False
            if not self._is_near_pose(command):  # the caller missed the unready period
                self._ready_s = now_s + _MIN_UNREADY_S
        is_stop = self._traits.drive == "speed" and command == Command(0, 0)
        self._command = command if self.is_ready(now_s) and not is_stop else None
        self._command_s = now_s

    def receive_data(self, data: bytes, now_s: float) -> None:
        """Handles the result of one read, which may be empty."""
        protocol = self._protocol
        # Data that was buffered during a stall is backdated, at most to the last write.
        arrival_s = max(now_s - self._unread_stall_s, self._written_s)
        self._unread_stall_s = 0.0
        if not data:
            return
        if now_s - self._received_s > _INTERBYTE_TIMEOUT_S:
            protocol.discard_partial_reply()
        self._received_s = now_s
        self._expected_bytes -= len(data)
        poses = protocol.parse_replies(data)
        if protocol.zoom_reading is not None:
            self._zoom = protocol.zoom_reading
            self._zoom_s = now_s
            protocol.zoom_reading = None
        if poses:
            self._handle_pose(poses[-1], now_s, arrival_s)
        if protocol.needs_repeat:
            protocol.needs_repeat = False
            self._resend_s = now_s
        if protocol.needs_greeting:
            protocol.needs_greeting = False
            if self.feedback is None:  # it has finished booting
                self._ready_s = min(self._ready_s, now_s + 0.2)
            self._handle_restart(now_s)

    def get_next_packet(self, now_s: float) -> bytes:
        """Returns the packet to write now: empty if none is due, or if the line is busy."""
        self._was_ready |= self.is_ready(now_s)
        protocol = self._protocol
        free_s = self._line_free_s
        if now_s - self._received_s < _REPLY_TIMEOUT_S:  # otherwise no reply is awaited
            free_s += self._reply_duration_s + protocol.reply_wait_s * (self._expected_bytes > 0)
        if protocol.turnaround_s:  # bounded, so that continuous noise cannot block a stop
            reply_end_s = min(self._received_s, free_s + _MAX_DEFERRAL_S)
            free_s = max(free_s, reply_end_s + protocol.turnaround_s)
        if now_s < free_s:
            return b""
        if not self._packets:
            message = self._encode_motion(now_s) or self._pop_request(now_s)
            self._packets += protocol.packets(message)
        packet = self._packets.popleft() if self._packets else b""
        self._written_s = now_s if packet else self._written_s
        self._expected_bytes = protocol.reply_bytes(packet) if packet else 0
        self._reply_duration_s = self._expected_bytes * BITS_PER_BYTE / self._traits.baud
        self._line_free_s = now_s + len(packet) * BITS_PER_BYTE / self._traits.baud
        return packet

    @property
    def _is_awaiting_replies(self) -> bool:
        has_fault = self._traits.drive == "position" and self._protocol.complaint is not None
        return (self._requires_replies or has_fault) and self._reply_count < REQUIRED_REPLY_COUNT

    def _is_near_pose(self, goal: Command | None) -> bool:
        if not (goal and self.feedback):
            return False
        return math.dist(goal[:2], self.feedback.pose) <= _GOAL_TOLERANCE_DEG

    def _handle_pose(self, pose: Pose, now_s: float, arrival_s: float) -> None:
        is_first = self.feedback is None
        zoom = self._zoom if now_s - self._zoom_s <= _ZOOM_TTL_S else None
        self.feedback = PositionFeedback(pose, arrival_s, zoom)
        if is_first:
            self._ready_s = min(self._ready_s, now_s)
            # Only if it was polled: one that replies only to moves would never become ready.
            self._requires_replies |= self._traits.drive == "position" and self._missed_polls > 0
            if self._is_near_pose(self._last_move):  # it has followed open-loop commands
                self._reply_count = REQUIRED_REPLY_COUNT
            elif self._was_ready:
                self._handle_restart(now_s)
        if self._is_unresponsive:
            self._is_unresponsive = False
            self.schedule_init(now_s)
        self._reply_count += self._missed_polls > 0  # a burst of queued replies counts once
        self._missed_polls = 0

    def _handle_restart(self, now_s: float) -> None:
        """Handles a possible restart, after which the configuration and pose are unknown."""
        self.schedule_init(now_s)
        if self._requires_replies:
            self._reply_count = 0
            self._command = None
            self._sent_command = None
            if self._was_ready:
                self._ready_s = now_s + _MIN_UNREADY_S
                self._is_goal_unverified = True

    def _encode_motion(self, now_s: float) -> bytes:
        """Returns the move or stop that is due, or empty bytes."""
        if now_s >= self._resend_s:
            self._sent_command = None
            self._sent_s = -math.inf
            self._resend_s = math.inf
        elapsed_s = now_s - self._sent_s
        is_expired = now_s - self._command_s > COMMAND_TTL_S
        if self._command is None or is_expired or not self.is_ready(now_s):
            interval_s = _STOP_INTERVALS_S[min(self._stop_count, len(_STOP_INTERVALS_S)) - 1]
            if self._stop_count and elapsed_s < interval_s:
                return b""
            self._sent_command = None
            self._sent_s = now_s
            self._stop_count += 1
            is_recent = self._stop_count <= len(_STOP_INTERVALS_S)
            return self._protocol.stop() if is_recent else self._protocol.encode_idle()
        period_s = 1 / self._traits.command_hz
        is_speed = self._traits.drive == "speed"
        is_stepping = self._traits.zooms_in_steps and self._command.zoom != 0
        is_resend_due = is_speed and elapsed_s > max(_RESEND_INTERVAL_S, period_s)
        is_resend_due |= is_stepping and elapsed_s >= period_s
        # The controller observes command_hz; this rate limit leaves a margin for jitter.
        if is_resend_due or (self._command != self._sent_command and elapsed_s >= 0.6 * period_s):
            self._sent_command = self._command
            self._sent_s = now_s
            self._stop_count = 0
            self._last_move = self._command
            return self._protocol.move(self._command)
        return b""

    def _pop_request(self, now_s: float) -> bytes:
        """Returns the next init message or query, once the previous reply has had its time."""
        if now_s < self._next_request_s:
            return b""
        if not self._requests:
            self._enqueue_requests(now_s)
        if not self._requests:
            return b""
        protocol = self._protocol
        message = self._requests.popleft()
        round_trip_s = 2.5 * len(message) * BITS_PER_BYTE / self._traits.baud
        self._next_request_s = now_s + protocol.reply_wait_s + round_trip_s
        # Init may cancel a move, and a simple gimbal may misread an unknown query as a move.
        if self._polls_since_init <= (1 if protocol.always_asked else PROBE_POLL_COUNT):
            self._resend_s = self._next_request_s
        return message

    def _enqueue_requests(self, now_s: float) -> None:
        """Queues a poll if one is due, preceded by the init sequence if that is due too."""
        needs_poll = self._is_awaiting_replies or now_s >= self._next_init_s
        is_urgent = needs_poll and not self._missed_polls
        if now_s - self._polled_s < (_FAST_POLL_INTERVAL_S if is_urgent else _POLL_INTERVAL_S):
            return
        if self._missed_polls >= _MAX_MISSED_POLLS and not self._is_unresponsive:
            self._is_unresponsive = True
            self._handle_restart(now_s)
        can_poll = self.feedback is not None or self._protocol.always_asked
        if now_s >= self._next_init_s:
            self._requests += self._protocol.greeting()
            self._polls_since_init = 0
            self._next_init_s = now_s + self._init_interval_s if self._is_unresponsive else math.inf
            max_interval_s = _MAX_INIT_INTERVAL_S if can_poll else _MAX_UNPOLLED_INIT_INTERVAL_S
            doubled_s = min(2 * self._init_interval_s, max_interval_s)
            self._init_interval_s = doubled_s if self._traits.reports else math.inf
        elif not can_poll:
            return
        queries = self._protocol.queries()
        self._requests += queries
        self._missed_polls += bool(queries)
        self._polls_since_init += 1
        self._polled_s = now_s
