import io
import struct
import threading
import zlib

import numpy as np
import PIL.Image
import pytest

import tfrfs
from tests.features.support import assert_same, image_file, pixels
from tfrfs.features import Features, Image, Sequence, decoding, images

RGB = pixels(5, 7, 3)


def back(feature, value, **options):
    features = Features({"x": feature})
    return features.decode(features.encode({"x": value}), **options)["x"]


@pytest.mark.parametrize(
    "value",
    [
        *(pixels(5, 7, channels) for channels in (1, 2, 3, 4)),
        pixels(5, 7, 1, dtype=np.uint16),
        pixels(5, 7, 4).view(np.float32),
    ],
    ids=lambda value: f"{value.shape[2]} of {value.dtype}",
)
def test_arrays_come_back_exactly(value):
    assert_same(back(Image((None, None, value.shape[2]), value.dtype), value), value)
    if value.dtype != np.float32:
        assert_same(back(Image((5, 7, None), value.dtype), value), value)


def test_a_file_is_stored_as_it_is_and_can_be_left_encoded(tmp_path):
    file = image_file(RGB, "jpeg")
    (tmp_path / "a.jpg").write_bytes(file)
    for value in (file, tmp_path / "a.jpg", io.BytesIO(file)):
        assert back(Image(), value, decode_images=False) == back(Image(decode=False), file) == file
    assert_same(back(Image(), file), np.asarray(PIL.Image.open(io.BytesIO(file))))
    assert_same(back(Image(), PIL.Image.fromarray(RGB)), RGB)
    assert back(Image(encoding_format="jpeg"), RGB, decode_images=False).startswith(b"\xff\xd8")


def test_files_get_the_features_channels():
    grey, palette = pixels(5, 7), PIL.Image.fromarray(RGB).quantize(8)
    assert_same(back(Image(), image_file(grey)), np.stack([grey] * 3, axis=2))
    assert_same(back(Image(), image_file(palette)), np.asarray(palette.convert("RGB")))
    assert_same(back(Image((None, None, 1)), grey), grey[..., None])


@pytest.mark.parametrize(
    ("feature", "value", "says"),
    [
        (Image(), "photo.png", "pathlib.Path"),
        (Image(), b"%!PS-Adobe-3.0 EPSF-3.0", "not an image"),
        (Image(), RGB / 255, "does not fit uint8"),
        (Image(), pixels(5, 7, 4), r"shape \(5, 7, 4\)"),
        (Image((4, 4, 3)), image_file(RGB), r"shape \(5, 7, 3\)"),
        (Image(dtype="uint16"), RGB, "Pillow cannot encode"),
        (Image((None, None, 1)), PIL.Image.fromarray(pixels(2, 2, dtype=np.uint16)), "does not fit uint8"),
    ],
    ids=range(7),
)
def test_what_is_no_such_image_is_refused(feature, value, says):
    with pytest.raises(tfrfs.ExampleError, match=f"feature 'x': .*{says}"):
        back(feature, value)


def test_a_cut_file_is_an_error():
    with pytest.raises(tfrfs.ExampleError, match="feature 'x': the image cannot be decoded"):
        back(Image(), image_file(pixels(64, 64, 3))[:-4000])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "count"), [(10_000, 1), (60_000, 1), (9_000, 20)])
def test_bombs_are_refused_by_their_headers(side, count):
    file, header = image_file(RGB), b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    bomb = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    with pytest.raises(tfrfs.ExampleError, match=r"max_decoded_size|decompression bomb"):
        Features({"x": Sequence(Image())}).decode(tfrfs.encode({"x": [bomb] * count}))


def test_a_batch_of_images_is_shared_among_the_cores(monkeypatch):
    meeting, pixels_of = threading.Barrier(2, timeout=60), images._pixels
    monkeypatch.setattr(decoding, "usable_cores", lambda: 2)
    monkeypatch.setattr(images, "_pixels", lambda *arguments: (meeting.wait(), pixels_of(*arguments))[1])
    features, frames = Features({"x": Image()}), pixels(4, 400, 400, 3)
    assert_same(features.decode_batch([features.encode({"x": frame}) for frame in frames])["x"], frames)
