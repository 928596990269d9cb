"""The publisher subprocess: it sends packets to one server, and reconnects indefinitely."""

import contextlib
import math
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import av

from firmware_app.camera.packets import Packet
from firmware_app.media.audio_encoder import SilentTrack
from firmware_app.media.h264 import extract_parameter_sets
from firmware_app.media.interleaver import Interleaver
from firmware_app.media.muxer import Muxer
from firmware_app.media.server_probe import TIMEOUT_S, ServerProbe
from firmware_app.media.srt import SrtCaller
from firmware_app.media.worker import Heartbeat, ParentConnection

_MAX_QUEUE_DELAY_S = 1.5
_RETRY_INTERVAL_S = 0.9
_STABLE_CONNECTION_S = 1.0
_IO_TIMEOUT_US = "4000000"
_MAX_RECENT_AUDIO_PACKETS = 500  # 10 s, by which an overloaded processor may delay the video


class PublisherConfig(NamedTuple):
    """The publisher subprocess's first message. Only `redacted_address` may be logged."""

    address: str
    redacted_address: str
    audio_codec: str | None


class StreamPublisher:
    """Publishes over RTSP, RTMP or SRT. Every connection starts at a keyframe."""

    def __init__(self, config: PublisherConfig, on_fault: Callable[[str | None], None]) -> None:
        """`on_fault` is called immediately, since the next `send_packet` may block for seconds."""
        self._config = config
        self._report_fault: Callable[[], None] = lambda: on_fault(self.fault)
        self._connection = contextlib.ExitStack()
        self._muxer: Muxer | None = None
        self._parameter_sets = b""
        self._last_attempt_s = -math.inf
        self._is_skipping = False
        self._recent_audio: deque[Packet] = deque(maxlen=_MAX_RECENT_AUDIO_PACKETS)
        self._interleaver: Interleaver | None = None
        self._silence: SilentTrack | None = None
        self._probe: ServerProbe | None = None
        self._connection_fault: str | None = None

    @property
    def fault(self) -> str | None:
        if (probe := self._probe) and probe.is_unresponsive:
            return (
                f"{self._config.redacted_address} has not responded for {TIMEOUT_S:g} s. "
                "Check the server and the network."
            )
        return self._connection_fault

    def send_packet(self, packet: Packet, queued_s: float, now_s: float) -> None:
        """Send `packet`. On a slow network, skip video to the next keyframe to bound the latency.

        Only the delay since `queued_s` counts, since the network did not cause any delay before it.
        """
        if packet.is_audio:
            self._recent_audio.append(packet)
        else:
            is_stale = now_s - queued_s > _MAX_QUEUE_DELAY_S
            self._is_skipping = is_stale or (self._is_skipping and packet.kind == "delta")
            if self._is_skipping:
                return
        try:
            if packet.kind == "key":
                self._ensure_connection(packet, now_s)
            if self._muxer:
                for each in self._silence.generate_packets(packet.time_s) if self._silence else ():
                    self._muxer.write_packet(each)
                interleaver = self._interleaver
                for each in interleaver.interleave_packet(packet) if interleaver else [packet]:
                    self._muxer.write_packet(each)
                if now_s - self._last_attempt_s > _STABLE_CONNECTION_S:
                    self._connection_fault = None
        except (av.FFmpegError, OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "its address is malformed"
            self._connection_fault = (
                f"Cannot publish to {self._config.redacted_address}: {cause}. "
                "Check the server and output.publish. Retrying every second."
            )
            self._report_fault()
            self.close()

    def close(self) -> None:
        self._muxer = None
        self._probe = None
        self._connection.close()

    def _ensure_connection(self, keyframe: Packet, now_s: float) -> None:
        """Connect if disconnected, and reconnect if the H.264 parameter sets have changed."""
        if (parameter_sets := extract_parameter_sets(keyframe.data)) != self._parameter_sets:
            self.close()
        has_audio = self._recent_audio and self._recent_audio[0].time_s <= keyframe.time_s
        is_awaiting_audio = self._config.audio_codec and not has_audio
        if self._muxer or is_awaiting_audio or now_s - self._last_attempt_s < _RETRY_INTERVAL_S:
            return
        self._parameter_sets = parameter_sets
        self._last_attempt_s = now_s
        destination: object = self._config.address
        options = {"rw_timeout": _IO_TIMEOUT_US, "tcp_nodelay": "1", "tls_verify": "1"}
        options["ca_file"] = (
            ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
        )
        if self._config.address.startswith("srt"):
            destination = SrtCaller(self._config.address)
            format_name = "mpegts"
            self._connection.callback(destination.close)
            options = {"omit_video_pes_length": "0", "pes_payload_size": "0"}
        elif self._config.address.startswith("rtsp"):
            format_name = "rtsp"
            options |= {"rtsp_transport": "tcp", "timeout": _IO_TIMEOUT_US}
        else:
            format_name = "flv"
            options |= {"flvflags": "no_duration_filesize"}
        audio_codec = self._config.audio_codec
        if format_name == "flv" and not audio_codec:  # YouTube requires an audio track
            audio_codec = "aac"
            self._silence = SilentTrack(keyframe.time_s)
        self._muxer = Muxer(destination, format_name, options, keyframe, audio_codec)
        self._connection.callback(self._muxer.close)
        if format_name != "mpegts":  # SRT has its own keep-alive
            self._probe = ServerProbe(self._config.address, self._report_fault)
            self._connection.callback(self._probe.close)
        if self._config.audio_codec:
            self._interleaver = Interleaver(keyframe.time_s, self._recent_audio)


def main() -> None:
    parent = ParentConnection()
    publisher = StreamPublisher(parent.config, lambda fault: parent.send_replies(Heartbeat(fault)))
    with contextlib.closing(publisher):
        for packet, queued_s in parent.receive_messages():
            if packet:
                publisher.send_packet(packet, queued_s, time.monotonic())
            parent.send_heartbeat(publisher.fault)


if __name__ == "__main__":
    main()
