"""Captures audio from an ALSA device, through the system's libasound.

PyAV's bundled copy has none of the system's plug-ins, and uses the device's smallest period.
"""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import Any

from firmware_app.camera.packets import SAMPLE_BYTES, SAMPLE_RATE_HZ, AudioSamples, SourceClock

# The first three are from alsa/pcm.h.
_STREAM_CAPTURE = 1
_FORMAT_S16_LE = 2
_ACCESS_RW_INTERLEAVED = 3
_CHANNEL_COUNT = 2
_BUFFER_US = 160_000
_SAMPLES_PER_READ = 1024
_RETRY_INTERVAL_S = 0.5


class AlsaMicrophone:
    """Calls `on_samples` from its own thread, and reopens the device after an error."""

    def __init__(self, name: str, on_samples: Callable[[AudioSamples], None]) -> None:
        self._name = name
        self._on_samples = on_samples
        self.fault: str | None = None
        threading.Thread(target=self._capture_audio, daemon=True).start()

    def _capture_audio(self) -> None:
        try:
            alsa = ctypes.CDLL("libasound.so.2")
        except OSError:
            self.fault = "output.audio needs ALSA. Run `sudo apt install alsa-utils`."
            return
        alsa.snd_strerror.restype = ctypes.c_char_p
        # With `plug`, ALSA converts from whatever rate and channels the device has.
        name = f"plug{self._name}" if self._name.startswith("hw:") else self._name
        while True:
            device = ctypes.c_void_p()
            error = alsa.snd_pcm_open(ctypes.byref(device), name.encode(), _STREAM_CAPTURE, 0)
            if error >= 0:
                error = self._read_samples(alsa, device)
                alsa.snd_pcm_close(device)
            self.fault = (
                f"No audio from {self._name}: {alsa.snd_strerror(error).decode()}. Check "
                "output.audio against `arecord -l`, and that this user is in the audio group."
            )
            time.sleep(_RETRY_INTERVAL_S)

    def _read_samples(self, alsa: Any, device: ctypes.c_void_p) -> int:
        """Read until an unrecoverable error, and return its ALSA error code."""
        layout = _FORMAT_S16_LE, _ACCESS_RW_INTERLEAVED, _CHANNEL_COUNT, SAMPLE_RATE_HZ
        length: int = alsa.snd_pcm_set_params(device, *layout, True, _BUFFER_US)
        clock = SourceClock()
        sample_count = 0
        data = ctypes.create_string_buffer(_SAMPLES_PER_READ * SAMPLE_BYTES)
        while length >= 0:
            if (length := alsa.snd_pcm_readi(device, data, ctypes.c_ulong(_SAMPLES_PER_READ))) < 0:
                # An overrun loses samples, which invalidates the clock offset.
                clock = SourceClock()
                length = alsa.snd_pcm_recover(device, length, True)
                continue
            sample_count += length
            self.fault = None
            end_s = clock.convert_timestamp(sample_count / SAMPLE_RATE_HZ, time.monotonic())
            start_s = end_s - length / SAMPLE_RATE_HZ
            self._on_samples(AudioSamples(data.raw[: length * SAMPLE_BYTES], start_s))
        return length
