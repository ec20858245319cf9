"""Deferred shading of the rasterizer's output: vertex colors times textures, under ambient and Lambertian light."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8, UInt32

from axolotl_jax.arrays import get_bucket_size, pad_rows
from axolotl_jax.geometry.cameras import Cameras
from axolotl_jax.geometry.platform_dispatch import gather_rows
from axolotl_jax.geometry.vectors import compute_squared_norm, cross, dot
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering.rasterizer import rasterize_triangles

# The intensities sum to less than 1, so that a white object differs from the background.
AMBIENT_INTENSITY = 0.5
DIFFUSE_INTENSITY = 0.45
# The direction to the light in the camera frame: above and to the left of the camera.
LIGHT_DIRECTION = np.array([-0.35, -0.55, -0.76], np.float32)
PIXELS_PER_BATCH = 8192
FACES_PER_BLOCK = 2048
MIN_BUFFER_SIZE = 16384
FACE_CHANNEL_COUNT = 8  # x, y, z, red, green, blue, u, v
WHITE_RGBA = np.uint32(0xFFFFFFFF)


class RenderedViews(NamedTuple):
    """The color images and depth maps of several views."""

    images: UInt8[np.ndarray, "views size size 3"]  # white on the background
    depths: Float[np.ndarray, "views size size"]  # 0 on the background


class _MeshBuffers(NamedTuple):
    """A mesh as padded device arrays, with all its textures in one flat array of texels."""

    # Each row has `FACE_CHANNEL_COUNT` values at the first corner, and then their changes along the two edges from it.
    faces: Float[jax.Array, "faces 24"]
    texture_layouts: Int[jax.Array, "faces 3"]  # (first texel, height, width) of the face's texture
    texels: UInt32[jax.Array, " texels"]  # packed RGBA


def render_mesh(mesh: TexturedMesh, cameras: Cameras, image_size: int) -> RenderedViews:
    """Returns the `image_size` × `image_size` color image and depth map of `mesh` in each of `cameras`."""
    images, depths = zip(*iter_rendered_views(mesh, cameras, image_size), strict=True)
    return RenderedViews(np.stack(images), np.stack(depths))


def iter_rendered_views(
    mesh: TexturedMesh, cameras: Cameras, image_size: int
) -> Iterator[tuple[UInt8[np.ndarray, "size size 3"], Float[np.ndarray, "size size"]]]:
    """Yields `(image, depth)` of `mesh`, `image_size` pixels square, for one of `cameras` at a time.

    Only the pixels that the mesh covers are shaded.
    """
    buffers = _build_mesh_buffers(mesh)
    rasterized_views = rasterize_triangles(mesh.triangles, cameras, image_size, image_size)
    for view_index, (depth, face_indices) in enumerate(rasterized_views):
        covered_indices = np.flatnonzero(face_indices >= 0)
        packed_image = np.full(image_size * image_size, WHITE_RGBA)
        for start in range(0, len(covered_indices), PIXELS_PER_BATCH):
            pixel_indices = covered_indices[start : start + PIXELS_PER_BATCH]
            packed_colors = _shade_pixels(
                buffers,
                cameras[view_index],
                image_size,
                pad_rows(pixel_indices, PIXELS_PER_BATCH),
                pad_rows(depth.take(pixel_indices), PIXELS_PER_BATCH),
                pad_rows(face_indices.take(pixel_indices), PIXELS_PER_BATCH),
            )
            packed_image[pixel_indices] = np.asarray(packed_colors)[: len(pixel_indices)]
        rgba_image = packed_image.view(np.uint8).reshape(image_size, image_size, 4)
        yield cv2.cvtColor(rgba_image, cv2.COLOR_RGBA2RGB), depth


def _build_mesh_buffers(mesh: TexturedMesh) -> _MeshBuffers:
    textures = [cv2.cvtColor(texture, cv2.COLOR_RGB2RGBA).view(np.uint32)[..., 0] for texture in mesh.textures]
    textures.append(np.full((1, 1), WHITE_RGBA))  # Texture index -1 selects this one.
    texture_shapes = np.array([texture.shape for texture in textures])
    texel_counts = texture_shapes.prod(1)
    texture_layouts = np.column_stack([np.cumsum(texel_counts) - texel_counts, texture_shapes]).astype(np.int32)
    texels = np.concatenate([texture.ravel() for texture in textures])

    face_count = len(mesh.triangles)
    padded_face_count = get_bucket_size(face_count, MIN_BUFFER_SIZE)
    faces = np.zeros((padded_face_count, 3 * FACE_CHANNEL_COUNT), np.float32)
    # NumPy is fastest on one long column at a time, in blocks that fit the CPU cache.
    for start in range(0, face_count, FACES_PER_BLOCK):
        rows = slice(start, min(start + FACES_PER_BLOCK, face_count))
        channels = np.concatenate([array[rows].T for array in (mesh.triangles, mesh.colors, mesh.uvs)]).copy("C")
        channels[:, 1:] -= channels[:, :1]
        faces[rows] = channels.swapaxes(0, 1).reshape(3 * FACE_CHANNEL_COUNT, -1).T
    face_layouts = pad_rows(texture_layouts.take(mesh.texture_indices, 0), padded_face_count)
    padded_texels = pad_rows(texels, get_bucket_size(len(texels), MIN_BUFFER_SIZE))
    return _MeshBuffers(*jax.device_put((faces, face_layouts, padded_texels)))


@partial(jax.jit, static_argnames="image_size")
def _shade_pixels(
    buffers: _MeshBuffers,
    camera: Cameras,
    image_size: int,
    pixel_indices: Int[jax.Array, " pixels"],
    depths: Float[jax.Array, " pixels"],
    face_indices: Int[jax.Array, " pixels"],
) -> UInt32[jax.Array, " pixels"]:
    """Returns the packed RGB color at the flat `pixel_indices`, which show the faces `face_indices` at `depths`.

    Vectors are lists of coordinate arrays. With a short last axis, the same arithmetic is several times slower.
    """
    fx, fy, cx, cy = camera.intrinsics
    x = (pixel_indices % image_size + 0.5 - cx) / fx
    y = (pixel_indices // image_size + 0.5 - cy) / fy
    rays = [right * x + down * y + forward for right, down, forward in camera.rotations]
    face_values = jax.lax.optimization_barrier(gather_rows(buffers.faces, face_indices).T)
    origins, first_edges, second_edges = face_values.reshape(3, FACE_CHANNEL_COUNT, -1)
    scaled_normals = cross(first_edges, second_edges)
    doubled_areas = jnp.maximum(jnp.sqrt(compute_squared_norm(scaled_normals)), 1e-20)
    normals = [component / doubled_areas for component in scaled_normals]
    offsets = [camera.centers[axis] - origins[axis] + rays[axis] * depths for axis in range(3)]
    first_weights = dot(cross(second_edges, normals), offsets) / doubled_areas
    second_weights = dot(cross(normals, first_edges), offsets) / doubled_areas
    *vertex_color, u, v = origins[3:] + first_weights * first_edges[3:] + second_weights * second_edges[3:]

    first_texels, texture_heights, texture_widths = gather_rows(buffers.texture_layouts, face_indices).T
    rows = jnp.clip(((jnp.floor(v) + 1 - v) * texture_heights).astype(jnp.int32), 0, texture_heights - 1)
    columns = jnp.clip(((u - jnp.floor(u)) * texture_widths).astype(jnp.int32), 0, texture_widths - 1)
    texels = gather_rows(buffers.texels, first_texels + rows * texture_widths + columns)

    # Lighting is two-sided: each normal is flipped to face the camera.
    world_light_direction = list((camera.rotations * LIGHT_DIRECTION).sum(1))
    light_cosines = -jnp.sign(dot(normals, rays)) * dot(normals, world_light_direction)
    intensities = AMBIENT_INTENSITY + DIFFUSE_INTENSITY * jnp.maximum(light_cosines, 0)
    red, green, blue = (
        jnp.round(jnp.clip(channel, 0, 1) * intensities * (texels >> shift & 255)).astype(jnp.uint32) << shift
        for channel, shift in zip(vertex_color, (0, 8, 16), strict=True)
    )
    return red | green | blue
