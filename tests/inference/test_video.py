"""Prediction of videos with the containers, frame rates and audio of cameras and editors."""

from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from afa_d2.data.readers.video import VideoReader, VideoWriter
from afa_d2.inference.backends.pytorch import PyTorchBackend

from ..helpers import limit_file_size, make_random_image, read_directory_contents, run_cli


class Audio(NamedTuple):
    codec: str
    seconds: float


CONSTANT_RATE_TIMES = [Fraction(index, 10) for index in range(12)]
VARIABLE_RATE_TIMES = [
    Fraction(milliseconds, 1000) for milliseconds in (0, 33, 66, 100, 900, 933, 2500, 2533)
]
HIGH_FRAME_RATE = Fraction(119_873, 1000)
# By file name, the options that differ from a constant-rate H.264 clip without audio.
VIDEOS = {
    "plain.mp4": {},
    # An edit list hides the frames with negative timestamps.
    "trimmed.mp4": {"times": [time - Fraction(7, 10) for time in CONSTANT_RATE_TIMES]},
    "variable.mkv": {"times": VARIABLE_RATE_TIMES, "rate": 30},
    "variable.webm": {
        "times": VARIABLE_RATE_TIMES,
        "rate": 30,
        "codec": "libvpx",
        "audio": Audio("libopus", 2.5),
    },
    "long audio.mp4": {"audio": Audio("aac", 4)},
    "long audio.mkv": {"audio": Audio("pcm_s16le", 4)},
    "fast.mp4": {
        "times": [index / HIGH_FRAME_RATE for index in range(12)],
        "rate": HIGH_FRAME_RATE,
    },
    "odd.AVI": {"codec": "mpeg4", "size": (41, 57)},
    "rotated.mov": {"rotation": -90},
}


def write_video(
    path, times=CONSTANT_RATE_TIMES, rate=10, codec="libx264", audio=None, size=(40, 56), rotation=0
):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    time_base = 1 / Fraction(rate if rate != 30 else 1000)
    with av.open(str(path), "w", options=options) as file:
        video_stream = file.add_stream(codec, Fraction(rate))
        video_stream.codec_context.height, video_stream.codec_context.width = size
        video_stream.codec_context.time_base = time_base
        if rotation:
            video_stream.set_display_rotation(rotation)
        if audio:
            audio_stream = file.add_stream(audio.codec, 48_000, layout="mono")
        for index, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(
                make_random_image(np.random.default_rng(index), size), "rgb24"
            )
            frame.pts = int(time / time_base)
            frame.time_base = time_base
            file.mux(video_stream.encode(frame))
        file.mux(video_stream.encode(None))
        if audio:
            tone = np.sin(np.arange(int(48_000 * audio.seconds), dtype=np.float32)[None] / 9) / 2
            frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            frame.sample_rate = 48_000
            frame.pts = 0
            file.mux([*audio_stream.encode(frame), *audio_stream.encode(None)])
    return path


def read_frame_times(path):
    with av.open(str(path)) as file:
        return [frame.time for frame in file.decode(video=0)]


@pytest.fixture
def predict(trained_run_directory, tmp_path):
    def run_predict(video, *args, output=tmp_path / "out"):
        run_cli(
            "predict",
            "--weights",
            trained_run_directory / "model_final.pth",
            video,
            "--output",
            output,
            *args,
        )
        return output

    return run_predict


@pytest.mark.parametrize("name", VIDEOS)
def test_overlay_preserves_frames_timestamps_and_audio(predict, tmp_path, name):
    options = VIDEOS[name]
    source = write_video(tmp_path / name, **options)
    output = predict(source)
    overlay = output / f"overlays/{source.stem}.mp4"
    masks = sorted((output / source.stem).iterdir())
    frame_count = sum(time >= 0 for time in options.get("times", CONSTANT_RATE_TIMES))
    assert [path.name for path in masks] == [f"{index:06d}.png" for index in range(frame_count)]
    assert read_frame_times(overlay) == pytest.approx(read_frame_times(source), abs=1e-3)
    size = options.get("size", (40, 56))
    assert np.shape(Image.open(masks[0])) == (size[::-1] if "rotation" in options else size)
    with av.open(str(overlay)) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        audio_codecs = [stream.codec_context.name for stream in file.streams.audio]
        assert audio_codecs == (["aac"] if "audio" in options else [])
        if "audio" in options:
            samples = np.hstack([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
            assert len(samples) / 48_000 == pytest.approx(options["audio"].seconds, abs=0.06)
            assert samples.std() == pytest.approx(0.5 / 2**0.5, rel=0.05)
    assert overlay.read_bytes().index(b"moov") < overlay.read_bytes().index(b"mdat")


def test_rotation_matches_opencv_and_colors_round_trip(tmp_path):
    with VideoReader(write_video(tmp_path / "a.mov", rotation=-90)) as video:
        frame, timing = next(iter(video))
        with VideoWriter(tmp_path / "b.mp4", video) as writer:
            writer.write(np.full((32, 32, 3), (20, 200, 90), np.uint8), timing)
            writer.finish()
    capture = cv2.VideoCapture(str(tmp_path / "a.mov"))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # which is not the default in every version
    _, bgr_frame = capture.read()
    assert np.abs(frame.astype(int) - bgr_frame[..., ::-1]).mean() < 3
    with VideoReader(tmp_path / "b.mp4") as video:
        frame, _ = next(iter(video))
        np.testing.assert_allclose(frame.mean((0, 1)), (20, 200, 90), atol=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_video_fails_without_output(predict, tmp_path, name):
    times = [Fraction(index, 10) for index in range(40)]
    source = write_video(tmp_path / name, times, codec="mpeg4" if name == "a.avi" else "libx264")
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    with pytest.raises(SystemExit, match=f"{name}.*(ends after|damaged)"):
        predict(source)
    assert read_directory_contents(tmp_path / "out") == {}


def test_video_resumes_after_a_full_disk(predict, tmp_path, monkeypatch):
    source = write_video(tmp_path / "a.mp4", size=(200, 200))
    expected = read_directory_contents(predict(source, output=tmp_path / "uninterrupted"))
    with limit_file_size(16_000), pytest.raises(SystemExit, match=r"a\.mp4.*Free some disk space"):
        predict(source)
    assert list(read_directory_contents(tmp_path / "out")) == ["UNFINISHED.txt"]

    predict_logits = PyTorchBackend.predict_logits
    predicted_frames = []

    def record_frames(backend, images):
        predicted_frames.extend(images)
        return predict_logits(backend, images)

    monkeypatch.setattr(PyTorchBackend, "predict_logits", record_frames)
    assert read_directory_contents(predict(source)) == expected
    assert len(predicted_frames) < len(CONSTANT_RATE_TIMES)


def test_shorter_video_of_the_same_name_removes_stale_frames(predict, tmp_path):
    predict(write_video(tmp_path / "a.mp4"), "--confidence")
    output = predict(write_video(tmp_path / "a.mp4", CONSTANT_RATE_TIMES[:2]))
    assert sorted(read_directory_contents(output)) == [
        "a/000000.png",
        "a/000001.png",
        "overlays/a.mp4",
    ]
