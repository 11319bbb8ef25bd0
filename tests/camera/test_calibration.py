import json
import struct

import cv2
import numpy as np
import pytest
import yaml

from barreleye import BarreleyeError, read_lens, write_lens
from barreleye.camera.calibration import read_calibration

MATRIX = np.array([[300.0, 0, 639.5], [0, 301, 479.5], [0, 0, 1]])
K = [0.02, -0.01, 0.003, -0.0004]
ROS = {
    "image_width": 1280,
    "image_height": 960,
    "camera_matrix": {"rows": 3, "cols": 3, "data": MATRIX.ravel().tolist()},
    "distortion_model": "equidistant",
    "distortion_coefficients": {"rows": 1, "cols": 4, "data": K},
}
KALIBR = {
    "camera_model": "pinhole",
    "distortion_model": "equidistant",
    "intrinsics": [300, 301, 639.5, 479.5],
    "distortion_coeffs": K,
    "resolution": [1280, 960],
}


def assert_expected_lens(lens):
    assert (lens.model, lens.size, lens.k) == ("kannala-brandt", (1280, 960), tuple(K))
    assert (lens.centre, lens.focal) == ((640, 480), (300, 301))


@pytest.mark.parametrize("suffix", ["yaml", "yml", "xml", "json"])
def test_reads_opencv_file_storage(tmp_path, suffix):
    path = tmp_path / f"lens.{suffix}"
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for key, value in {
        "image_width": 1280,
        "image_height": 960,
        "K": MATRIX,
        "D": np.array([K]),
    }.items():
        storage.write(key, value)
    storage.release()
    assert_expected_lens(read_lens(path))


@pytest.mark.parametrize("content", [ROS, {"cam0": KALIBR}], ids=["ros", "kalibr"])
def test_reads_yaml_with_bom_and_crlf(tmp_path, content):
    path = tmp_path / "caméra 1.YAML"
    path.write_bytes(yaml.safe_dump(content).replace("\n", "\r\n").encode("utf-8-sig"))
    assert_expected_lens(read_lens(path))


BASALT = {"fx": 300, "fy": 301, "cx": 639.5, "cy": 479.5}
COLMAP = "1280 960 300 301 640 480 0.02 -0.01 0.003 -0.0004"
ROSTOPIC_ECHO = (
    "header:\n  frame_id: ''\nheight: 1000\nwidth: 1400\ndistortion_model: equidistant\n"
    f"D: {[*K, 0]}\nK: [300, 0, 699.5, 0, 301, 499.5, 0, 0, 1]\n"
    "roi: {x_offset: 60, y_offset: 20, height: 960, width: 1280}\n---\n"
)


def make_basalt_json(camera_type, **values):
    camera = {"camera_type": camera_type, "intrinsics": BASALT | values}
    return json.dumps({"value0": {"intrinsics": [camera], "resolution": [[1280, 960]]}})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "calibration.json",
            make_basalt_json("kb4", **{f"k{index}": k for index, k in enumerate(K, 1)}),
        ),
        ("cameras.txt", f"# Camera list\n3 OPENCV_FISHEYE {COLMAP}\n4 PINHOLE 9 9 5 5 4 4\n"),
        ("cameras.bin", struct.pack("<QiiQQ8d", 1, 1, 5, 1280, 960, 300, 301, 640, 480, *K)),
        ("echo.yaml", ROSTOPIC_ECHO * 2),
        ("echo.txt", ROSTOPIC_ECHO),
        (
            "camodocal.yaml",
            "%YAML:1.0\n---\nmodel_type: KANNALA_BRANDT\nimage_width: 1280\nimage_height: 960\n"
            "projection_parameters: {k2: 2e-02, k3: -1.0e-02, k4: 0.003, k5: -0.0004,\n"
            "  mu: 300, mv: 301, u0: 639.5, v0: 479.5}\n",
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_reads_same_lens_from_each_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert_expected_lens(read_lens(tmp_path / name))


def test_reads_npz_without_unpickling(tmp_path):
    path, ragged = tmp_path / "lens.npz", np.array([{}], object)
    np.savez_compressed(path, mtx=MATRIX, dist=np.c_[K], DIM=(1280, 960), rvecs=ragged)
    assert_expected_lens(read_lens(path))
    np.savez(path, K=ragged, D=K)
    with pytest.raises(BarreleyeError, match="pickle"):
        read_lens(path)


SIN, COS, TAN = np.sin(1), np.cos(1), np.tan(1)
PINHOLE_RADIUS = TAN * (1 - 0.1 * TAN**2 + 0.015 * TAN**4) + 3 * 0.002 * TAN**2
CAMODOCAL = "image_width: 1280\nimage_height: 960\n"


@pytest.mark.parametrize(
    ("text", "radius"),
    [
        (
            make_basalt_json("eucm", alpha=0.6, beta=1.1),
            SIN / (0.6 * np.hypot(1.1**0.5 * SIN, COS) + 0.4 * COS),
        ),
        (make_basalt_json("ucm", alpha=0.6), SIN / (0.6 + 0.4 * COS)),
        (make_basalt_json("fov", w=0.9), np.arctan(2 * TAN * np.tan(0.45)) / 0.9),
        ("1 SIMPLE_RADIAL_FISHEYE 1280 960 300 640 480 0.02", 1.02),
        ("1 THIN_PRISM_FISHEYE 1280 960 300 301 640 480 0.02 0 0 0.001 0.01 0 0.004 0", 1.037),
        ("1 OPENCV 1280 960 300 301 640 480 -0.1 0.015 0 0.002", PINHOLE_RADIUS),
        (
            json.dumps({"cameraMatrix": MATRIX.tolist(), "dist": [[-0.1, 0.015, 0, 0.002, 0]]}),
            PINHOLE_RADIUS,
        ),
        (
            yaml.safe_dump(
                {
                    "cam0": KALIBR
                    | {"distortion_model": "radtan", "distortion_coeffs": [-0.1, 0.015, 0, 0.002]}
                }
            ),
            PINHOLE_RADIUS,
        ),
        (
            CAMODOCAL + "distortion_parameters: {k1: -0.1, k2: 0.015, p1: 0, p2: 0.002}\n"
            "projection_parameters: {fx: 300, fy: 301, cx: 639.5, cy: 479.5}",
            PINHOLE_RADIUS,
        ),
        (
            CAMODOCAL + "poly_parameters: {p0: -300, p1: 0, p2: 0, p3: 0, p4: 0}\n"
            "affine_parameters: {ac: 1.01, ad: 0, ae: 0, cx: 639.5, cy: 479.5}",
            1.01 * TAN,
        ),
    ],
    ids=range(10),
)
def test_projection_at_one_radian_matches_closed_form(tmp_path, text, radius):
    (path := tmp_path / "lens.yaml").write_text(text)
    write_lens(read_lens(path), path := tmp_path / "lens.json")
    pixel, _ = read_lens(path).project(np.array([SIN, 0, COS]))
    assert pixel == pytest.approx((640 + 300 * radius, 480), abs=0.01)


def test_synwoodscape_y_axis_is_negated(tmp_path):
    extrinsic = {
        "quaternion": [0, 0, 0, 1],
        "translation used in CARLA (CARLA reference)": [2, 1, 1],
    }
    content = {"intrinsic": WOODSCAPE | {"k1": 335}, "extrinsic": extrinsic}
    (path := tmp_path / "MVR.json").write_text(json.dumps(content))
    assert read_calibration(path).pose.position == (2, -1, 1)


def test_path_suffix_selects_kalibr_camera(tmp_path):
    sphere = {"camera_model": "ds", "intrinsics": [-0.2, 0.6, 300, 301, 639.5, 479.5]}
    (path := tmp_path / "chain.yaml").write_text(yaml.safe_dump({"cam0": KALIBR, "cam1": sphere}))
    assert read_lens(f"{path}:cam1").alpha == 0.6
    with pytest.raises(BarreleyeError, match="has no cam2"):
        read_lens(f"{path}:cam2")


def test_reads_kitti_360_format(tmp_path):
    (path := tmp_path / "image_02.yaml").write_text(
        "%YAML:1.0\n---\nmodel_type: MEI\nimage_width: 1400\nimage_height: 1400\n"
        "mirror_parameters:\n   xi: 2.2e+00\n"
        "distortion_parameters: {k1: 1e-02, k2: 1.5, p1: 4e-04, p2: 4e-04}\n"
        "projection_parameters: {gamma1: 1300, gamma2: 1301, u0: 716, v0: 705}\n"
    )
    lens = read_lens(path)
    assert (lens.model, lens.xi, lens.k, lens.centre) == ("mei", 2.2, (0.01, 1.5), (716.5, 705.5))


def test_woodscape_projection_matches_published_values(shared):
    lens, pose, *_ = read_calibration(shared / "data/lenses/woodscape/front.json")
    pixels, _ = lens.project(np.array([[0, 0, 1], [1, 0, 1], [1, 0, 0]]))
    assert pixels[:, 0] - 0.5 == pytest.approx([643.44, 911.20, 1241.45], abs=0.01)
    assert pose.world_from_camera[:, 2] == pytest.approx([0.9177, 0.0069, -0.3973], abs=1e-4)


def test_ocamcalib_projection_matches_stored_inverse_polynomial(shared):
    path = shared / "data/lenses/ocamcalib/calib_results_0.txt"
    rows = [
        line.split() for line in path.read_text().splitlines() if line.strip()[:1] not in ("#", "")
    ]
    inverse, (row, column), (c, d, e) = (np.array(rows[index], float) for index in (1, 2, 3))
    down, right, forward = 0.3, 0.8, 0.2
    radial = np.hypot(down, right)
    radius = np.polyval(inverse[:0:-1], np.arctan(-forward / radial))
    x, y = down / radial * radius, right / radial * radius
    pixel = read_lens(path).project(np.array([right, down, forward]))[0] - 0.5
    assert pixel == pytest.approx([x * e + y + column, x * c + y * d + row], abs=0.1)


def test_real_calibrations_round_trip_through_json(shared, tmp_path):
    files = [
        path
        for path in (shared / "data/lenses").glob("*/*")
        if path.suffix in (".json", ".yaml", ".txt")
    ]
    assert len(files) > 8
    for path in files:
        write_lens(lens := read_lens(path), tmp_path / "lens.json")
        assert read_lens(tmp_path / "lens.json") == lens
        assert lens.max_angle > np.radians(80)


WOODSCAPE = {
    "k2": 0,
    "k3": 0,
    "k4": 0,
    "width": 1280,
    "height": 966,
    "cx_offset": 0,
    "cy_offset": 0,
}
BILLION_LAUGHS_YAML = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{b}: &{b} [{','.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("name", "text", "error_pattern"),
    [
        ("a.json", json.dumps({"intrinsic": WOODSCAPE | {"k1": 0.02}}), "OpenCV's coefficients"),
        ("a.yaml", yaml.safe_dump(ROS | {"distortion_model": "cubic"}), "cubic is not supported"),
        ("a.yaml", yaml.safe_dump({"cam0": {"camera_model": "ds"}}), "intrinsics.* is missing"),
        ("a.yaml", ROSTOPIC_ECHO.replace(", 0]", ", 0.1]"), "5 coefficients"),
        ("a.txt", f"1 RADIAL_FISHEYE {COLMAP}", "must have 5 numbers, got 8"),
        ("a.npz", "PK", "damaged"),
        ("a.bin", "\1", "damaged"),
        ("a.json", "[]", "not a calibration"),
        ("a.json", "{", "not valid JSON"),
        ("a.yaml", BILLION_LAUGHS_YAML, "limit"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "entities"),
    ],
)
def test_invalid_calibration_error_names_file_and_reason(tmp_path, name, text, error_pattern):
    (tmp_path / name).write_text(text)
    with pytest.raises(BarreleyeError, match=f"{name}.*{error_pattern}"):
        read_lens(tmp_path / name)
