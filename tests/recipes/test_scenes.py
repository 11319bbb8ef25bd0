"""The scene renderer, against closed forms. The bodies are a stand-in, so anny is not needed."""

import numpy as np
import pytest
import shapely

from barreleye.camera.views import MercatorView, StereographicView

pytest.importorskip("numba", reason="the recipes need numba")

from recipes.scenes import assets, materials, mesh, people, rasterizer, renderer, scene

SIDE = 96
GRAY = materials.make_material(0.5)


@pytest.fixture(scope="module")
def scene_renderer(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("assets"), np.random.default_rng(0)
    shape = mesh.make_ellipsoid((0, 0, 0), (0.5, 0.3, 1.7), GRAY)
    bone_count = len(assets.BONES)
    np.savez(
        directory / "bodies.npz",
        vertices=shape.vertices[None],
        faces=shape.faces,
        weights=np.eye(bone_count)[np.zeros(len(shape.vertices), int)],
        joints=rng.normal(0, 0.1, (1, bone_count, 3)),
        eyes=[[0.03, -0.1, 0.7]],
        parents=[-1] + [0] * (bone_count - 1),
    )
    box = mesh.make_boxes((0, 0, 0.7), (1.8, 4, 1.4), GRAY)._replace(materials=0)._asdict()
    arrays = {f"{name}.{key}": x for name in assets.VEHICLE_MESHES for key, x in box.items()}
    np.savez(directory / "vehicles.npz", **arrays)
    np.save(directory / "textures.npy", np.zeros(1))
    instance = renderer.Renderer(directory, SIDE)
    mipmap = assets.build_mipmap(rng.integers(64, 192, (8, 8, 3), np.uint8))
    texture_count = materials.FIRST_PHOTO + materials.PHOTO_COUNT
    instance.textures = np.broadcast_to(mipmap, (texture_count, *mipmap.shape))
    return instance


def make_empty_scene(scene_renderer, view):
    result = scene.Scene(np.random.default_rng(0), view, 4.0, scene_renderer.people)
    result.add(mesh.make_rectangles((0, 0, 0), (400, 400), GRAY))
    return result


@pytest.mark.parametrize(
    "view",
    [
        StereographicView((SIDE, SIDE), 60, False, -1, 0.3),
        MercatorView((SIDE, SIDE), 45, False, 0.2, -1.2),
    ],
)
def test_a_polygon_is_the_projected_surface_without_its_occluded_part(scene_renderer, view):
    layout = make_empty_scene(scene_renderer, view)
    layout.add(mesh.make_rectangles((1.5, 0, 0.5), (2, 3), GRAY), class_name="car")
    layout.add(mesh.make_rectangles((1, 0.8, 2), (1, 0.6), GRAY))
    [instance] = scene_renderer.render(layout, "day", False).instances

    def project(box, height):
        points = shapely.get_coordinates(shapely.box(*box).segmentize(0.05))
        rays = np.insert(points, 2, height - layout.camera_height, axis=1)
        return shapely.Polygon(view.from_rays(rays)) & shapely.box(0, 0, SIDE, SIDE)

    whole = project((0.5, -1.5, 2.5, 1.5), 0.5)
    expected, actual = whole - project((0.5, 0.5, 1.5, 1.1), 2), instance.to_polygon()
    assert (expected & actual).area / (expected | actual).area > 0.95
    assert instance.visibility == pytest.approx(expected.area / whole.area, abs=0.01)
    assert instance.visibility < 0.95


def test_the_shadow_map_holds_the_height_of_the_highest_face():
    boxes = mesh.make_boxes([(4, 4, 1), (5, 4, 3)], [(5, 5, 2), (1, 1, 2)], GRAY)
    heights = rasterizer.rasterize_shadow_map(boxes.vertices, boxes.faces, 10)
    assert (heights[4, 3], heights[4, 5]) == pytest.approx((2, 4))
    assert heights[0, 0] < -1e6


def test_random_scenes_depend_on_the_seed_alone_and_include_empty_ones(scene_renderer):
    def render(count):
        scene_renderer.people.meshes.clear()
        rng = np.random.default_rng(5)
        return [scene_renderer.render_random_scene(rng) for _ in range(count)]

    scenes = render(16)
    np.testing.assert_array_equal(render(2)[1].image, scenes[1].image)
    assert {"person", "car"} <= {x.class_name for item in scenes for x in item.instances}
    assert any(not item.instances for item in scenes)
    assert all(item.image.shape == (SIDE, SIDE, 3) and item.image.std() > 1 for item in scenes)


def test_align_vectors_gives_a_rotation_onto_the_target():
    source, target = np.array([0.3, 0.1, -2.0]), np.array([0.0, -0.6, 0.8])
    rotation = people.align_vectors(source, target)
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=5e-3)
    np.testing.assert_allclose(rotation @ source / np.linalg.norm(source), target, atol=5e-3)
