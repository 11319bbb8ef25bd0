"""Rasterization and shading kernels, compiled by Numba. Positions are relative to the camera.

Coverage is tested on each pixel's ray, not in the image plane, so straight edges curve exactly
as they do in a Mercator or stereographic view.
"""

import math

import numpy as np
from numba import njit

from recipes.scenes.materials import (
    BACKDROP,
    BASE,
    EMISSION,
    GLOSS,
    TEXTURE,
    TEXTURE_SCALE,
    TINT,
)

TEXTURE_SIDE, MIP_LEVEL_COUNT = 384, 7
_TILE_SIDE = 16
_SHADOW_TAPS = np.array([[0.9, 0.1], [-0.55, 0.45], [0.1, -0.35], [-0.3, -0.85], [0.15, 0.7]])

compile_kernel = njit(cache=True, fastmath=True, error_model="numpy")


@compile_kernel
def _get_row(array, index):
    return float(array[index, 0]), float(array[index, 1]), float(array[index, 2])


@compile_kernel
def _cross(a, b):
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compile_kernel
def _dot(a, b):
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compile_kernel
def _scale(a, factor):
    return a[0] * factor, a[1] * factor, a[2] * factor


@compile_kernel
def _add(a, b):
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@compile_kernel
def _normalize(a):
    return _scale(a, 1 / math.sqrt(_dot(a, a) + 1e-30))


@compile_kernel
def _get_pixel(image, y, x):
    return float(image[y, x, 0]), float(image[y, x, 1]), float(image[y, x, 2])


@compile_kernel
def _compute_edge_planes(vertices, i, j, k):
    """Return three vectors whose products with a ray are its barycentrics over its distance."""
    a, b, c = _get_row(vertices, i), _get_row(vertices, j), _get_row(vertices, k)
    opposite = _cross(b, c)
    factor = 1 / (_dot(a, opposite) + 1e-30)
    return _scale(opposite, factor), _scale(_cross(c, a), factor), _scale(_cross(a, b), factor)


@compile_kernel
def compute_vertex_normals(vertices, faces):
    """Return the (V, 3) unit normals, as the area-weighted mean of the adjacent faces'."""
    normals = np.zeros(vertices.shape)
    for face in faces:
        origin = _scale(_get_row(vertices, face[0]), -1.0)
        first = _add(_get_row(vertices, face[1]), origin)
        normal = _cross(first, _add(_get_row(vertices, face[2]), origin))
        for index in face:
            for axis in range(3):
                normals[index, axis] += normal[axis]
    for index in range(len(normals)):
        normals[index] = _normalize(_get_row(normals, index))
    return normals


@compile_kernel
def _is_tile_outside(plane, rays, focal, x0, y0, x1, y1):
    nearest = max(
        _dot(plane, _get_pixel(rays, y0, x0)),
        _dot(plane, _get_pixel(rays, y0, x1)),
        _dot(plane, _get_pixel(rays, y1, x0)),
        _dot(plane, _get_pixel(rays, y1, x1)),
    )
    tolerance = (_TILE_SIDE / focal) ** 2 / 4  # radians: a tile's sides curve
    return nearest < -tolerance * math.sqrt(_dot(plane, plane))


@compile_kernel
def rasterize_faces(vertices, pixels, faces, face_instances, rays, focal):
    """Find the nearest face on each of the (S, S, 3) unit `rays`.

    `pixels` (V, 2) are the projected `vertices`; the faces of an instance must be consecutive.
    `focal` is the view's pixels per radian.

    Return each pixel's face index (-1 for none) and inverse distance, and for each instance the
    number of pixels that it would cover without occlusion.
    """
    side = len(rays)
    face_map = np.full((side, side), -1, np.int32)
    inverse_depths = np.zeros((side, side), np.float32)
    last_instances = np.full((side, side), -1, np.int16)
    amodal_areas = np.zeros(face_instances.max() + 1, np.int64)
    for face in range(len(faces)):
        i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
        xs = pixels[i, 0], pixels[j, 0], pixels[k, 0]
        ys = pixels[i, 1], pixels[j, 1], pixels[k, 1]
        extent = max(max(xs) - min(xs), max(ys) - min(ys))
        margin = extent**2 / (4 * focal) + 0.05 if extent < focal else 1e6  # edges curve
        left = math.ceil(max(min(xs) - margin - 0.5, 0))
        top = math.ceil(max(min(ys) - margin - 0.5, 0))
        right = math.floor(min(max(xs) + margin - 0.5, side - 1))
        bottom = math.floor(min(max(ys) + margin - 0.5, side - 1))
        if left > right or top > bottom:
            continue
        first, second, third = _compute_edge_planes(vertices, i, j, k)
        instance = face_instances[face]
        for y0 in range(top, bottom + 1, _TILE_SIDE):
            for x0 in range(left, right + 1, _TILE_SIDE):
                x1, y1 = min(x0 + _TILE_SIDE - 1, right), min(y0 + _TILE_SIDE - 1, bottom)
                if extent > _TILE_SIDE and (
                    _is_tile_outside(first, rays, focal, x0, y0, x1, y1)
                    or _is_tile_outside(second, rays, focal, x0, y0, x1, y1)
                    or _is_tile_outside(third, rays, focal, x0, y0, x1, y1)
                ):
                    continue
                for y in range(y0, y1 + 1):
                    for x in range(x0, x1 + 1):
                        ray = _get_pixel(rays, y, x)
                        a, b, c = _dot(first, ray), _dot(second, ray), _dot(third, ray)
                        if min(a, b, c) < 0 or not 0 < a + b + c < 20:
                            continue
                        if last_instances[y, x] != instance:
                            last_instances[y, x] = instance
                            amodal_areas[instance] += 1
                        if a + b + c > inverse_depths[y, x]:
                            inverse_depths[y, x], face_map[y, x] = a + b + c, face
    return face_map, inverse_depths, amodal_areas


@compile_kernel
def rasterize_shadow_map(points, faces, side):
    """Return the greatest z in each texel. `points` are (V, 3): texels, and meters toward light."""
    heights = np.full((side, side), -1e9, np.float32)
    for face in range(len(faces)):
        a, b = _get_row(points, faces[face, 0]), _get_row(points, faces[face, 1])
        c = _get_row(points, faces[face, 2])
        left, top = (
            math.ceil(max(min(a[0], b[0], c[0]), 0)),
            math.ceil(max(min(a[1], b[1], c[1]), 0)),
        )
        right = math.floor(min(max(a[0], b[0], c[0]), side - 1))
        bottom = math.floor(min(max(a[1], b[1], c[1]), side - 1))
        area = (b[0] - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (b[1] - a[1])
        if left > right or abs(area) < 1e-9:
            continue
        for y in range(top, bottom + 1):
            for x in range(left, right + 1):
                u = ((x - a[0]) * (c[1] - a[1]) - (c[0] - a[0]) * (y - a[1])) / area
                v = ((b[0] - a[0]) * (y - a[1]) - (x - a[0]) * (b[1] - a[1])) / area
                if min(u, v) >= 0 and u + v <= 1:
                    heights[y, x] = max(heights[y, x], a[2] + u * (b[2] - a[2]) + v * (c[2] - a[2]))
    return heights


@compile_kernel
def _sample_texture(textures, texture, u, v, level):
    """Sample bilinearly with mirrored repeat. A texture's mip levels lie side by side."""
    side = TEXTURE_SIDE >> level
    x = abs(u - 2 * math.floor(u / 2 + 0.5)) * (side - 1.001)
    y = (1 - abs(v - 2 * math.floor(v / 2 + 0.5))) * (side - 1.001)
    column, row = min(max(int(x), 0), side - 2), min(max(int(y), 0), side - 2)
    x, y, column = x - column, y - row, column + 2 * (TEXTURE_SIDE - side)
    total = (0.0, 0.0, 0.0)
    for dy in range(2):
        for dx in range(2):
            weight = (x if dx else 1 - x) * (y if dy else 1 - y) / 255
            r, c = row + dy, column + dx
            red, green = textures[texture, r, c, 0], textures[texture, r, c, 1]
            total = _add(total, _scale((red, green, textures[texture, r, c, 2]), weight))
    return total


@compile_kernel
def _compute_light_visibility(point, light, shadow_map, y, x):
    """Return the fraction of the main light that reaches `point`, averaged over five taps."""
    matrix, side = light.shadow_matrix, len(shadow_map)
    u = _dot(_get_row(matrix, 0), point) + matrix[0, 3]
    v = _dot(_get_row(matrix, 1), point) + matrix[1, 3]
    height = _dot(_get_row(matrix, 2), point) + light.shadow_bias
    # Neighboring pixels mirror the taps, so that downsampling smooths the penumbra.
    radius_u, radius_v = light.penumbra * (1 - 2 * (x & 1)), light.penumbra * (1 - 2 * (y & 1))
    visibility = 1.0
    for tap in range(len(_SHADOW_TAPS)):
        column = int(u + radius_u * _SHADOW_TAPS[tap, 0] + 0.5)
        row = int(v + radius_v * _SHADOW_TAPS[tap, 1] + 0.5)
        if 0 <= column < side and 0 <= row < side and shadow_map[row, column] > height:
            visibility -= 1 / len(_SHADOW_TAPS)
    return visibility


@compile_kernel
def shade_pixels(mesh, face_map, rays, textures, backdrop, light, shadow_map):
    """Return the (S, S, 3) float32 sRGB image of `face_map`, which `rasterize_faces` made.

    `light` is a `lighting.Light`. `backdrop` (S, S, 3) is shown where no face is, and is the
    albedo of `BACKDROP` materials.
    """
    side, materials, uvs, lamps = len(rays), mesh.materials, mesh.uvs, light.lamps
    image = np.empty((side, side, 3), np.float32)
    direction = _get_row(light.shadow_matrix, 2)
    step = _add(
        _get_pixel(rays, side // 2, side // 2), _scale(_get_pixel(rays, side // 2, 0), -1.0)
    )
    pixel_angle = math.sqrt(_dot(step, step)) / (side // 2)
    previous_face, i, j, k, index, texel_density = -1, 0, 0, 0, 0, 0.0
    first = second = third = (0.0, 0.0, 0.0)
    for y in range(side):
        for x in range(side):
            face = face_map[y, x]
            if face < 0:
                for channel in range(3):
                    image[y, x, channel] = backdrop[y, x, channel] * light.sky
                continue
            if face != previous_face:
                previous_face, index = face, mesh.face_materials[face]
                i, j, k = mesh.faces[face, 0], mesh.faces[face, 1], mesh.faces[face, 2]
                first, second, third = _compute_edge_planes(mesh.vertices, i, j, k)
                edge = _add(_get_row(mesh.vertices, j), _scale(_get_row(mesh.vertices, i), -1.0))
                uv_length = abs(uvs[j, 0] - uvs[i, 0]) + abs(uvs[j, 1] - uvs[i, 1])
                texel_density = uv_length / math.sqrt(_dot(edge, edge) + 1e-12) * TEXTURE_SIDE
            ray = _get_pixel(rays, y, x)
            a, b, c = _dot(first, ray), _dot(second, ray), _dot(third, ray)
            distance = 1 / (a + b + c)
            a, b, c = a * distance, b * distance, c * distance
            normal = _add(
                _scale(_get_row(mesh.normals, i), a), _scale(_get_row(mesh.normals, j), b)
            )
            normal = _normalize(_add(normal, _scale(_get_row(mesh.normals, k), c)))
            facing = -_dot(normal, ray)
            if facing < 0:
                normal, facing = _scale(normal, -1.0), -facing

            texture, texel = int(materials[index, TEXTURE]), (0.0, 0.0, 0.0)
            if texture == BACKDROP:
                texel = _get_pixel(backdrop, y, x)
            elif texture >= 0:
                scale = materials[index, TEXTURE_SCALE]
                u = (a * uvs[i, 0] + b * uvs[j, 0] + c * uvs[k, 0]) * scale
                v = (a * uvs[i, 1] + b * uvs[j, 1] + c * uvs[k, 1]) * scale
                footprint = (
                    texel_density * scale * distance * pixel_angle / math.sqrt(facing + 0.02)
                )
                level = 0
                while footprint > 2 and level < MIP_LEVEL_COUNT - 1:
                    footprint, level = footprint / 2, level + 1
                texel = _sample_texture(textures, texture, u, v, level)

            point = _scale(ray, distance)
            lifted = _add(point, _scale(normal, light.shadow_bias))
            direct = light.direct * _compute_light_visibility(lifted, light, shadow_map, y, x)
            diffuse = direct * max(_dot(normal, direction) * 0.9 + 0.1, 0.0)
            for lamp in range(len(lamps)):
                offset = _add(_get_row(lamps, lamp), _scale(point, -1.0))
                squared = _dot(offset, offset) + 0.5
                diffuse += (
                    lamps[lamp, 3] * max(_dot(offset, normal), 0.0) / squared / math.sqrt(squared)
                )
            ambient = light.ambient * (0.62 + 0.38 * normal[2])

            gloss, reflection, highlight = materials[index, GLOSS], (0.0, 0.0, 0.0), 0.0
            if gloss > 0.02:
                mirrored = _add(ray, _scale(normal, 2 * facing))
                u, v = mirrored[0] * 0.5 + point[0] * 0.02, mirrored[1] * 0.5 + point[1] * 0.02
                fresnel = gloss * light.sky * (0.25 + 0.6 * (1 - facing) ** 3)
                fresnel *= 0.65 + 0.35 * mirrored[2]
                reflection = _scale(_sample_texture(textures, light.environment, u, v, 3), fresnel)
                highlight = gloss * direct * max(_dot(mirrored, direction), 0.0) ** 32
            for channel in range(3):
                albedo = materials[index, BASE + channel]
                albedo += materials[index, TINT + channel] * texel[channel]
                irradiance = ambient + diffuse * light.color[channel] + materials[index, EMISSION]
                color = albedo * math.sqrt(irradiance)  # sRGB is about the square root of radiance
                image[y, x, channel] = color + reflection[channel] + highlight
    return image
