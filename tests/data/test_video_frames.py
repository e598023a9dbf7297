"""Colours and orientation of decoded video, against the formulas of the ITU-R standards."""

import av
import numpy as np
import pytest

from afa_d2 import UserError
from afa_d2.data.readers.video import VideoReader, VideoWriter

BT709, UNSPECIFIED, BT601, BT2020, PQ, HLG = 1, 2, 6, 9, 16, 18
LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}
BT709_TO_BT2020 = np.array(  # ITU-R BT.2087
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)


def encode_ycbcr(signal, matrix, full_range=False):
    red_weight, blue_weight = LUMA_WEIGHTS[matrix]
    luma = signal @ (red_weight, 1 - red_weight - blue_weight, blue_weight)
    cb = (signal[2] - luma) / (2 - 2 * blue_weight)
    cr = (signal[0] - luma) / (2 - 2 * red_weight)
    if full_range:
        return np.array([255 * luma, 128 + 255 * cb, 128 + 255 * cr])
    return np.array([16 + 219 * luma, 128 + 224 * cb, 128 + 224 * cr])


def encode_bt2020(rgb, transfer):
    """Return the BT.2100 signal of an 8-bit BT.709 colour, with white at 203 cd/m²."""
    light = BT709_TO_BT2020 @ (np.array(rgb) / 255) ** 2.4
    if transfer == PQ:
        power = (light * 203 / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        display = light * 203 / 1000
        scene = display * (display @ (0.2627, 0.6780, 0.0593)) ** (-0.2 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return light ** (1 / 2.4)


def write_clip(path, colors, size=(32, 32), bits=8, **tags):
    """Write one uniform frame for each 8-bit Y'CbCr triple in ``colors``."""
    pixel_format, dtype = ("yuv420p", "u1") if bits == 8 else ("yuv420p10le", "<u2")
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", 10, {"qp": "1", "preset": "ultrafast"})
        codec = stream.codec_context
        codec.height, codec.width = size
        codec.pix_fmt = pixel_format
        for name, value in tags.items():
            setattr(codec, name, value)
        for color in colors:
            frame = av.VideoFrame(size[1], size[0], pixel_format)
            for plane, value in zip(frame.planes, color, strict=True):
                np.frombuffer(plane, dtype)[:] = round(value * 2 ** (bits - 8))
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def read_colors(path):
    with VideoReader(path) as video:
        return [pixels[8, 8].astype(int) for pixels, _ in video]


@pytest.mark.parametrize(
    "transfer, primaries",
    [(HLG, BT2020), (PQ, BT2020), (BT709, BT2020), (HLG, UNSPECIFIED), (UNSPECIFIED, BT2020)],
)
def test_hdr_and_wide_gamut_are_converted_to_bt709(tmp_path, transfer, primaries):
    expected = [(255, 255, 255), (128, 128, 128), (200, 90, 60), (80, 170, 90), (70, 90, 190)]
    colors = [encode_ycbcr(encode_bt2020(rgb, transfer), BT2020) for rgb in expected]
    tags = {"color_trc": transfer, "color_primaries": primaries, "colorspace": primaries}
    path = write_clip(tmp_path / "a.mp4", colors, bits=10, **tags)
    np.testing.assert_allclose(read_colors(path), expected, atol=3)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    "size, tag, matrix",
    [
        ((720, 1280), UNSPECIFIED, BT709),
        ((1280, 720), UNSPECIFIED, BT709),
        ((576, 720), UNSPECIFIED, BT601),
        ((640, 480), UNSPECIFIED, BT601),
        ((720, 1280), BT601, BT601),
        ((32, 32), BT709, BT709),
    ],
)
def test_matrix_comes_from_the_tag_or_the_size(tmp_path, size, tag, matrix, full_range):
    expected = np.array([(255, 255, 255), (0, 0, 0), (20, 200, 90)])
    colors = [encode_ycbcr(rgb / 255, matrix, full_range) for rgb in expected]
    path = write_clip(tmp_path / "a.mp4", colors, size, colorspace=tag, color_range=1 + full_range)
    np.testing.assert_allclose(read_colors(path), expected, atol=3)


def test_display_p3_is_converted_to_bt709(tmp_path):
    bt709_to_p3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
    expected = np.array([200, 90, 60])
    signal = (bt709_to_p3 @ (expected / 255) ** 2.4) ** (1 / 2.4)
    tags = {"color_primaries": 12, "colorspace": BT709}
    path = write_clip(tmp_path / "a.mp4", [encode_ycbcr(signal, BT709)], bits=10, **tags)
    np.testing.assert_allclose(read_colors(path), [expected], atol=3)


def test_unsupported_matrix_is_a_user_error(tmp_path):
    path = write_clip(tmp_path / "a.mp4", [(100, 90, 190)], colorspace=10)
    with pytest.raises(UserError, match=r"a\.mp4.*matrix coefficients 10"):
        read_colors(path)


def test_written_video_is_tagged_as_it_is_encoded(tmp_path):
    source = write_clip(tmp_path / "a.mp4", [(100, 128, 128)], color_trc=HLG, color_range=2)
    rgb = np.array([20, 200, 90], np.uint8)
    with VideoReader(source) as video, VideoWriter(tmp_path / "b.mp4", video) as writer:
        writer.write(np.full((32, 32, 3), rgb), next(iter(video))[1])
        writer.finish()
    with av.open(str(tmp_path / "b.mp4")) as file:
        frame = next(file.decode(video=0))
        tags = frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range
        stored = [bytes(plane)[0] for plane in frame.planes]
    assert tags == (BT709, BT709, BT709, 1)
    np.testing.assert_allclose(stored, encode_ycbcr(rgb / 255, BT709), atol=2)


@pytest.mark.parametrize("is_flipped", [False, True])
@pytest.mark.parametrize("rotation_count", range(4))
def test_every_display_matrix_is_applied(tmp_path, rotation_count, is_flipped):
    stored = np.zeros((32, 48, 3), np.uint8)
    stored[:16, :16] = 255
    with av.open(str(tmp_path / "a.mov"), "w") as file:
        stream = file.add_stream("libx264", 10)
        stream.codec_context.height, stream.codec_context.width = stored.shape[:2]
        stream.set_display_rotation(90 * rotation_count, hflip=is_flipped)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")))
        file.mux(stream.encode(None))
    expected = np.rot90(stored, rotation_count)
    expected = expected[:, ::-1] if is_flipped else expected
    with VideoReader(tmp_path / "a.mov") as video:
        np.testing.assert_array_equal(next(iter(video))[0] > 127, expected > 127)
