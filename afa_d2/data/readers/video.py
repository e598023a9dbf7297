"""Reading and writing video through PyAV. Frames are (H, W, 3) uint8 RGB."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from ...utils.errors import UserError
from .video_frames import (
    BT709,
    apply_display_matrix,
    convert_to_rgb,
    read_display_matrix,
    swaps_axes,
)

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})

# A file is truncated if all its streams end this long before the duration in its header.
_TRUNCATION_TOLERANCE_SECONDS = 0.25
_BROWSER_AUDIO_CODECS = ("aac", "mp3")
_AUDIO_SAMPLE_RATE = 48_000
_LIMITED_COLOR_RANGE = 1


class Timing(NamedTuple):
    """A frame's presentation timestamp and duration, in units of the stream's time base."""

    start: int
    duration: int


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _convert_to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)


def _open_container(path: Path) -> Any:
    # A playlist with a video's suffix could otherwise make FFmpeg access the network.
    options = {"protocol_whitelist": "file"}
    return av.open(str(path.absolute()), container_options=options)


class VideoReader(ExitStack):
    """Iterates over a file's main video stream, with the orientation and colours of a player."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        try:
            self._container = self.enter_context(_open_container(path))
        except av.FFmpegError as error:
            raise self._build_read_error(error.strerror) from error
        self.stream = self._container.streams.best("video")
        if self.stream is None or self.stream.codec_context is None:
            self.close()
            raise self._build_read_error("it has no video stream in a supported codec")
        frame_rate = self.stream.guessed_rate or self.stream.average_rate or 25
        self.frame_rate = _convert_to_fraction(frame_rate)
        self.sample_aspect_ratio = _convert_to_fraction(self.stream.sample_aspect_ratio or 1)
        self.time_base = _convert_to_fraction(self.stream.time_base)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Timing]]:
        default_duration = max(round(1 / (self.frame_rate * self.time_base)), 1)
        previous_timing: Timing | None = None
        for frame in self._decode_frames():
            display_matrix = read_display_matrix(frame)
            if previous_timing is None and swaps_axes(display_matrix):
                self.sample_aspect_ratio = 1 / self.sample_aspect_ratio
            start = _repair_timestamp(frame.pts, previous_timing)
            timing = Timing(start, frame.duration or default_duration)
            yield apply_display_matrix(self._convert_frame(frame), display_matrix), timing
            previous_timing = timing
        if previous_timing is None:
            raise self._build_read_error("it has no frames")

    def _convert_frame(self, frame: Any) -> np.ndarray:
        try:
            return convert_to_rgb(frame)
        except av.FFmpegError as error:
            raise self._build_read_error(
                f"FFmpeg cannot convert {frame.format.name} with matrix coefficients "
                f"{frame.colorspace} and transfer {frame.color_trc} to RGB ({error.strerror})"
            ) from error

    def _decode_frames(self) -> Iterator[Any]:
        end_seconds = 0.0
        video_packet_count = 0
        try:
            for packet in self._container.demux():
                start = packet.dts if packet.pts is None else packet.pts
                if start is not None:
                    end = start + (packet.duration or 0)
                    end_seconds = max(end_seconds, end * _convert_to_fraction(packet.time_base))
                if packet.stream is self.stream:
                    if packet.size > 0:
                        video_packet_count += 1
                    yield from packet.decode()
        except av.FFmpegError as error:
            reason = f"it is damaged near {float(end_seconds):.1f} s ({error.strerror})"
            raise self._build_read_error(reason) from error
        has_all_frames = 0 < self.stream.frames <= video_packet_count
        if not has_all_frames:
            self._check_duration(end_seconds)

    def _check_duration(self, actual_seconds: float) -> None:
        expected_seconds = (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":  # FFmpeg derives its duration from the file size
            expected_seconds = self.stream.frames * self.time_base
        tolerance = max(_TRUNCATION_TOLERANCE_SECONDS, float(2 / self.frame_rate))
        if actual_seconds < expected_seconds - tolerance:
            raise UserError(
                f"{self.path} ends after {float(actual_seconds):.1f} of its "
                f"{float(expected_seconds):.1f} seconds. Copy it again."
            )

    def _build_read_error(self, reason: object) -> UserError:
        return UserError(f"Cannot read {self.path} as a video: {reason}. Replace or remove it.")


def _repair_timestamp(timestamp: int | None, previous_timing: Timing | None) -> int:
    """Replace a missing or non-increasing ``timestamp`` by the end of the previous frame."""
    if previous_timing is None:
        return timestamp or 0
    if timestamp is None or timestamp <= previous_timing.start:
        return previous_timing.start + previous_timing.duration
    return timestamp


class VideoWriter(ExitStack):
    """Writes browser-compatible H.264 in MP4. The file is complete only after `finish`.

    The video has the size of its first frame, padded to even dimensions.
    """

    def __init__(self, path: Path, source: VideoReader) -> None:
        """
        Args:
            path: the output file.
            source: supplies the frame rate, the time base and the audio.
        """
        super().__init__()
        self._source = source
        container = av.open(str(path), "w", options={"movflags": "faststart"})
        self._container = self.enter_context(container)
        self._video_stream = self._container.add_stream(
            "libx264",
            rate=source.frame_rate.limit_denominator(10_000),
            options={"crf": "20", "preset": "veryfast"},
        )
        self._durations: dict[int, int] = {}  # of the frames that the encoder buffers, by timestamp
        source_container = self.enter_context(_open_container(source.path))
        self._audio_packets = self._iterate_audio_packets(source_container)
        self._next_audio_packet: Any = None
        self._is_configured = False

    def write(self, pixels: np.ndarray, timing: Timing) -> None:
        """Append one frame, and the audio up to its timestamp.

        Args:
            pixels: (H, W, 3) uint8 RGB.
            timing: of the corresponding frame of the source.
        """
        height, width = pixels.shape[:2]
        pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if not self._is_configured:
            self._configure_encoder(height=pixels.shape[0], width=pixels.shape[1])
            # This adds the audio stream, which must exist before the first packet is muxed.
            self._next_audio_packet = next(self._audio_packets, None)
            self._is_configured = True
        codec = self._video_stream.codec_context
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame = frame.reformat(
            codec.width,
            codec.height,
            "yuv420p",
            dst_colorspace="ITU709",
            dst_color_range=_LIMITED_COLOR_RANGE,
        )
        frame.pts = timing.start
        frame.time_base = self._source.time_base
        self._durations[timing.start] = timing.duration
        self._encode_frame(frame)
        self._mux_audio(end_seconds=float(timing.start * self._source.time_base))

    def finish(self) -> None:
        """Flush the encoder and the remaining audio, and close the file."""
        self._encode_frame(None)
        self._mux_audio(end_seconds=math.inf)
        self.close()

    def _configure_encoder(self, height: int, width: int) -> None:
        codec = self._video_stream.codec_context
        codec.height = height
        codec.width = width
        codec.pix_fmt = "yuv420p"
        codec.sample_aspect_ratio = self._source.sample_aspect_ratio
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = _LIMITED_COLOR_RANGE
        codec.time_base = self._video_stream.time_base = self._source.time_base
        codec.max_b_frames = 0  # with B-frames, MP4 has a wrong duration at a variable frame rate

    def _encode_frame(self, frame: Any) -> None:
        for packet in self._video_stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0)
            self._container.mux(packet)

    def _mux_audio(self, end_seconds: float) -> None:
        while self._next_audio_packet is not None:
            packet = self._next_audio_packet
            if packet.pts * _convert_to_fraction(packet.time_base) > end_seconds:
                return
            self._container.mux(packet)
            self._next_audio_packet = next(self._audio_packets, None)

    def _iterate_audio_packets(self, source_container: Any) -> Iterator[Any]:
        """Copy the source's audio if browsers can play it, and otherwise transcode it to AAC."""
        source_stream = source_container.streams.best("audio")
        if source_stream is None or source_stream.codec_context is None:
            return
        is_playable = source_stream.codec_context.codec.canonical_name in _BROWSER_AUDIO_CODECS
        # Other containers may lack the timestamps that MP4 requires.
        if is_playable and "mp4" in source_container.format.name:
            yield from self._copy_audio(source_container, source_stream)
        else:
            yield from self._transcode_audio(source_container, source_stream)

    def _copy_audio(self, source_container: Any, source_stream: Any) -> Iterator[Any]:
        stream = self._container.add_stream_from_template(source_stream)
        for packet in source_container.demux(source_stream):
            if packet.pts is not None:
                packet.stream = stream
                yield packet

    def _transcode_audio(self, source_container: Any, source_stream: Any) -> Iterator[Any]:
        layout = "mono" if source_stream.codec_context.channels == 1 else "stereo"
        stream = self._container.add_stream("aac", _AUDIO_SAMPLE_RATE, layout=layout)
        resampler = av.AudioResampler("fltp", layout, _AUDIO_SAMPLE_RATE)
        sample_index = None
        try:
            for frame in source_container.decode(source_stream):
                if sample_index is None:
                    sample_index = round((frame.time or 0) * _AUDIO_SAMPLE_RATE)
                for resampled_frame in resampler.resample(frame):
                    resampled_frame.pts = sample_index
                    resampled_frame.time_base = Fraction(1, _AUDIO_SAMPLE_RATE)
                    sample_index += resampled_frame.samples
                    yield from stream.encode(resampled_frame)
        except av.InvalidDataError as error:
            raise UserError(
                f"The audio of {self._source.path} is damaged. Copy it again."
            ) from error
        yield from stream.encode(None)
