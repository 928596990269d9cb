"""Transcodes a video file's audio tracks to AAC, for a new file."""

import contextlib
import logging
from collections.abc import Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import av
import av.filter

from firmware_app.camera.decoder import (
    get_default_audio_stream,
    get_video_stream,
    open_video_file,
    read_packets,
)
from firmware_app.camera.packets import SAMPLE_RATE_HZ

log = logging.getLogger(__name__)


class AudioTranscoder:
    """Decodes one audio stream of `container`, and encodes it on demand as 48 kHz AAC."""

    def __init__(self, container: Any, stream_index: int, path: Path) -> None:
        self._source = container.streams[stream_index]
        self._packets = read_packets(container, get_video_stream(container, path))
        self._is_default = self._source is get_default_audio_stream(container)
        self._layout = "mono" if self._source.codec_context.layout.nb_channels == 1 else "stereo"

    def add_to_file(self, file: Any, start_s: float) -> None:
        """Add the output stream to `file`, which begins at the source's time `start_s`."""
        self._stream = file.add_stream("aac", SAMPLE_RATE_HZ, layout=self._layout)
        self._stream.disposition = av.stream.Disposition.default.value * self._is_default
        tags = self._source.metadata
        self._stream.metadata.update(
            {key: tags[key] for key in ("language", "title") if tags.get(key, "\0").isprintable()}
        )
        self._frames = self._resample_frames(round(start_s * SAMPLE_RATE_HZ))
        self._next_frame = next(self._frames, None)

    def encode_until(self, time_s: float) -> list[Any]:
        """Return the packets of the remaining audio that starts before the output's `time_s`."""
        packets = []
        while self._next_frame is not None and self._next_frame.time < time_s:
            packets += self._stream.encode(self._next_frame)
            self._next_frame = next(self._frames, None)
        return packets

    def flush_encoder(self) -> list[Any]:
        return list(self._stream.encode(None))

    def _decode_frames(self) -> Iterator[Any]:
        is_damaged = False
        with contextlib.suppress(av.FFmpegError):  # the file ends where it is damaged
            for packet in (each for each in self._packets if each.stream is self._source):
                try:
                    yield from packet.decode()
                except av.FFmpegError:
                    if not is_damaged:
                        log.warning("Audio stream %d has damaged parts.", self._source.index)
                    is_damaged = True

    def _resample_frames(self, start_sample: int) -> Iterator[Any]:
        """Yield gapless audio from `start_sample`, padded and trimmed to match the timestamps."""
        sample_count = 0
        for _, frames in groupby(
            self._decode_frames(), lambda frame: (frame.format.name, frame.layout.name, frame.rate)
        ):
            first = next(frames)
            first_pts = (start_sample + sample_count) * first.rate // SAMPLE_RATE_HZ
            graph = av.filter.Graph()
            graph.link_nodes(
                graph.add_abuffer(
                    format=first.format.name,
                    sample_rate=first.rate,
                    layout=first.layout.name,
                    time_base=self._source.time_base,
                ),
                graph.add(
                    "aresample",
                    f"{SAMPLE_RATE_HZ}:async=1:min_hard_comp=0.02:first_pts={first_pts}",
                ),
                graph.add("aformat", f"sample_fmts=fltp:channel_layouts={self._layout}"),
                graph.add("abuffersink"),
            ).configure()
            for frame in chain([first], frames, [None]):
                graph.push(frame)
                with contextlib.suppress(BlockingIOError, EOFError):
                    while True:
                        resampled: Any = graph.pull()
                        resampled.pts = sample_count
                        sample_count += resampled.samples
                        yield resampled


@contextlib.contextmanager
def open_audio_tracks(path: Path) -> Iterator[list[AudioTranscoder]]:
    """Open each audio track with its own demuxer, so poor interleaving needs no buffering."""
    with contextlib.ExitStack() as stack:
        tracks = []
        streams = [] if path.is_dir() else stack.enter_context(open_video_file(path)).streams.audio
        for stream in streams:
            if stream.codec_context:
                container = stack.enter_context(open_video_file(path))
                tracks.append(AudioTranscoder(container, stream.index, path))
            else:
                log.warning("Audio stream %d has no decoder, and is omitted.", stream.index)
        yield tracks
