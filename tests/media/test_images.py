import struct
import zlib

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from support import make_bright_box_frame

from barreleye import BarreleyeError, read_image
from barreleye.media.images import read_image_size


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied_for_every_input_type(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(make_bright_box_frame())).save(
        path := tmp_path / f"a.{suffix}", exif=exif
    )
    assert read_image_size(path) == (160, 120)
    with Image.open(path) as opened:
        for image in (read_image(path), read_image(opened)):
            assert np.abs(image.astype(int) - make_bright_box_frame()).mean() < 2


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "png"), ("CMYK", "tif")]
)
def test_other_modes_are_converted_to_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(make_bright_box_frame()).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(read_image(path), make_bright_box_frame())


@pytest.mark.parametrize("factor", [257, 256, 16, 4])
@pytest.mark.parametrize("name", ["gray.png", "gray.pgm", "rgb.png", "rgb.tif", "rgb.ppm"])
def test_16_12_and_10_bits_convert_to_8_bits_for_every_input_type(tmp_path, name, factor):
    expected = make_bright_box_frame() // (np.uint8([1, 2, 3]) if "rgb" in name else 1)
    stored = (expected if "rgb" in name else expected[..., :1]).astype(np.uint16) * factor
    cv2.imwrite(path := tmp_path / name, stored[..., ::-1])
    with Image.open(path) as opened:
        assert all(
            np.array_equal(read_image(image_input), expected)
            for image_input in (path, opened, stored)
        )


def test_exif_orientation_is_applied_to_16_bit_color(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    chunk = b"eXIf" + exif.tobytes().removeprefix(b"Exif\0\0")
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    data = cv2.imencode(".png", np.rot90(make_bright_box_frame()).astype(np.uint16) * 16)[
        1
    ].tobytes()
    (path := tmp_path / "a.png").write_bytes(data[:33] + chunk + data[33:])
    assert np.array_equal(read_image(path), make_bright_box_frame())


def test_brightness_does_not_depend_on_a_frames_brightest_pixels(tmp_path):
    dark = np.full((120, 160), 40 * 16, np.uint16)
    hot, lit = dark.copy(), make_bright_box_frame()[..., 0].astype(np.uint16) * 16
    hot[4, 4] = 4095
    assert read_image(hot)[0, 0, 0] == read_image(dark)[0, 0, 0]
    paths = [tmp_path / f"frame_{number}.png" for number in range(3)]
    for path, pixels in zip(paths, (dark, hot, lit), strict=True):
        cv2.imwrite(path, pixels)
    assert [read_image(path)[0, 0, 0] for path in paths] == [40, 40, 40]


def test_a_tiled_heic_is_read_completely(shared, tmp_path):
    path = shared / "cases/running/tiled.heic"
    image = read_image(path)
    assert image.shape == (1024, 1024, 3) and read_image_size(path) == (1024, 1024)
    with av.open(str(path)) as container:
        last_tile = next(container.decode(video=3)).to_ndarray(format="rgb24")
    assert np.abs(image[512:, 512:].astype(int) - last_tile).mean() < 3
    (cut := tmp_path / "cut.heic").write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(BarreleyeError, match=r"cut\.heic"):
        read_image(cut)


def test_200_megapixels_are_rejected_from_the_header(tmp_path):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 10_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(BarreleyeError, match=r"huge\.png.*limit of 80 megapixels"):
        read_image(path)


def test_a_truncated_image_and_a_float_array_are_rejected(tmp_path):
    Image.fromarray(make_bright_box_frame()).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(BarreleyeError, match=r"a\.jpg"):
        read_image(path)
    with pytest.raises(BarreleyeError, match="uint8"):
        read_image(make_bright_box_frame() / 255)
