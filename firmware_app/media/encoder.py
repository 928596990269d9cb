"""The encoder subprocess: it receives raw frames and audio samples, and returns packets."""

import time
from collections import deque
from typing import NamedTuple

from firmware_app.camera.packets import AudioSamples
from firmware_app.media.audio_encoder import AudioEncoder
from firmware_app.media.h264 import VideoEncoder
from firmware_app.media.microphone import AlsaMicrophone
from firmware_app.media.worker import DroppedMessage, ParentConnection

_MAX_QUEUE_DELAY_S = 0.5
_MAX_PENDING_READS = 250  # 5 s
_NO_AUDIO_FAULT = "No audio input, so the output is silent. Check output.audio and the microphone."


class EncoderConfig(NamedTuple):
    """The encoder subprocess's first message. `encoder_names` are in order of preference."""

    encoder_names: tuple[str, ...]
    fps: float
    bitrate_kbps: int | None
    audio_codec: str | None
    microphone: str | None
    audio_delay_s: float


def main() -> None:
    parent = ParentConnection()
    config: EncoderConfig = parent.config
    video = VideoEncoder(config.encoder_names, config.fps, config.bitrate_kbps)
    start_s = time.monotonic()
    audio = AudioEncoder(config.audio_codec, start_s) if config.audio_codec else None
    # So that the microphone never waits for a frame to be encoded:
    pending_samples: deque[AudioSamples] = deque(maxlen=_MAX_PENDING_READS)

    def queue_samples(samples: AudioSamples) -> None:
        pending_samples.append(samples)
        parent.interrupt_wait()

    microphone = AlsaMicrophone(config.microphone, queue_samples) if config.microphone else None
    for message, queued_s in parent.receive_messages():
        if isinstance(message, AudioSamples):
            pending_samples.append(message)
        elif message and time.monotonic() - max(queued_s, start_s) > _MAX_QUEUE_DELAY_S:
            parent.send_replies(DroppedMessage())
        elif message:
            parent.send_replies(*video.encode(message))
        fault = microphone.fault if microphone else None
        if audio:  # on the queue's clock: audio that waits behind this message is not missing
            if not pending_samples:
                parent.send_replies(*audio.encode(None, queued_s))
            for _ in range(len(pending_samples)):
                data, time_s = pending_samples.popleft()
                delayed = AudioSamples(data, time_s + config.audio_delay_s)
                parent.send_replies(*audio.encode(delayed, queued_s))
            fault = fault or (_NO_AUDIO_FAULT if audio.is_input_missing(queued_s) else None)
        parent.send_heartbeat(fault)
    parent.send_replies(*video.flush())


if __name__ == "__main__":
    main()
