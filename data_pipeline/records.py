"""The record that a dataset stores for one object, and how it is computed. All coordinates are in the model frame."""

from dataclasses import dataclass
from typing import Annotated, Any

import cv2
import numpy as np
import pydantic
from jaxtyping import Float, Int, UInt16

from axolotl_jax.data_pipeline.augmentation import PlacementConfig
from axolotl_jax.data_pipeline.prerendered import PrerenderedObject
from axolotl_jax.data_pipeline.view_codec import decode_depth_levels, decode_image, encode_pixels
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import nearest
from axolotl_jax.geometry.cameras import TRELLIS_CAMERA_DISTANCE, Cameras, look_at, sample_trellis_cameras
from axolotl_jax.mesh.components import find_outer_faces
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.sdf import SignedDistanceGrid, compute_sdf_grid
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import RenderedViews
from axolotl_jax.rendering.shading import iter_rendered_views
from axolotl_jax.schema import Fraction, PositiveInt, check_ranges

type Record = dict[str, Any]
type CameraDistance = Annotated[float, pydantic.Field(ge=2, le=100)]  # The minimum is outside the cube [-1, 1]³.

DEPTH_LEVELS_PER_UNIT = 8192  # 16 bits then cover the far side of the cube.
QUERY_BOUND = 1.3  # Uniform queries must still fill the cube after a placement shrinks or rotates the object.
UNIFORM_QUERY_FRACTION = 0.25
QUERY_NOISE_STDS = (0.01, 0.03, 0.08)
MIN_SDF_SAMPLE_COUNT = 32768  # of the surface samples from which distances are measured
MIN_MESH_THICKNESS = 1e-5


@dataclass(frozen=True)
class PrepareConfig:
    """The settings of `axolotl prepare`."""

    views: PositiveInt
    """The number of views per object. A prerendered object may have fewer."""
    image_size: PositiveInt
    """The width and height of each view, in pixels."""
    resolution: PositiveInt
    """The number of cells along each axis of the SDF grid that makes the mesh watertight."""
    surface_points: PositiveInt
    """The number of surface points with normals per object."""
    queries: PositiveInt
    """The number of SDF samples per object, which supervise an autoencoder."""
    validation_share: Fraction = 0.0
    """The fraction of the objects that is held out for validation."""
    placements: PlacementConfig = PlacementConfig()
    """The data augmentation by rotation, reflection, scale and translation."""
    camera_distances: tuple[CameraDistance, CameraDistance] | None = None
    """The range of the log-uniform camera distance, with the focal length adjusted to match; None for TRELLIS's."""

    def __post_init__(self) -> None:
        check_ranges(self, "camera_distances")

    @property
    def sizes(self) -> tuple[float, ...]:
        """The settings that a record depends on. Record keys hash the `repr` of this tuple, so its order is fixed."""
        counts = (self.views, self.image_size, self.resolution, self.surface_points, self.queries)
        return *counts, *(self.camera_distances or ())


def make_record(
    rng: np.random.Generator, mesh: TexturedMesh, config: PrepareConfig, prerendered: PrerenderedObject | None = None
) -> Record:
    """Returns the record of `mesh` without its `id`. `make_record_features` describes all fields but `views`.

    The views come from `prerendered` if it is given, and are otherwise rendered from TRELLIS's camera distribution.
    Each has a compressed `image` and `depth`.
    """
    mesh, _ = mesh.normalize_to_model_frame()
    _check_not_flat(mesh.triangles.reshape(-1, 3))
    triangles = cap_holes(mesh.triangles)
    sdf_grid = compute_sdf_grid(triangles[find_outer_faces(triangles)], config.resolution)
    samples = sample_surface(rng, sdf_grid.extract_triangles(), max(config.surface_points, MIN_SDF_SAMPLE_COUNT))
    surface = np.concatenate([samples.points, samples.normals], 1, dtype=np.float32)
    if prerendered:
        cameras = prerendered.cameras
        views = prerendered.iter_views()
    else:
        cameras = _sample_cameras(rng, config)
        views = iter_rendered_views(mesh, cameras, config.image_size)
    encoded_views = [
        {"image": encode_pixels(image), "depth": encode_pixels(_quantize_depth(depth, depth_offset))}
        for (image, depth), depth_offset in zip(views, _compute_depth_offsets(np.asarray(cameras.poses)), strict=True)
    ]
    return {
        "surface": surface[: config.surface_points].astype(np.float16),
        "skin": np.float32(sdf_grid.surface_offset),
        "queries": _sample_sdf_queries(rng, sdf_grid, surface, config.queries).astype(np.float16),
        "intrinsics": cameras.intrinsics,
        "poses": cameras.poses,
        "views": encoded_views,
    }


def decode_views(
    record: Record, view_indices: Int[np.ndarray, " views"], is_mirrored: bool = False, depth_scale: float = 1
) -> RenderedViews:
    """Returns the images and depth maps of `record` at `view_indices`. The background has depth 0.

    `is_mirrored` flips each view horizontally, and `depth_scale` multiplies its depths.
    """
    images = []
    depths = []
    for index, depth_offset in zip(view_indices, _compute_depth_offsets(record["poses"][view_indices]), strict=True):
        view = record["views"][index]
        image = decode_image(view["image"])
        levels = decode_depth_levels(view["depth"])
        if is_mirrored:
            image = cv2.flip(image, 1)
            levels = cv2.flip(levels, 1)
        depth = levels * np.float32(1 / DEPTH_LEVELS_PER_UNIT)
        if depth_offset:
            depth += (levels > 0) * depth_offset
        depth *= np.float32(depth_scale)
        images.append(image)
        depths.append(depth)
    return RenderedViews(np.stack(images), np.stack(depths))


def _sample_cameras(rng: np.random.Generator, config: PrepareConfig) -> Cameras:
    cameras = sample_trellis_cameras(rng, config.views, config.image_size)
    if not config.camera_distances:
        return cameras
    min_distance, max_distance = config.camera_distances
    distances = min_distance * (max_distance / min_distance) ** rng.random((config.views, 1))
    centers = np.asarray(cameras.centers) * distances / TRELLIS_CAMERA_DISTANCE
    return look_at(centers, np.zeros((1, 3)), config.image_size)


def _check_not_flat(vertices: Float[np.ndarray, "vertices 3"]) -> None:
    min_variance_axis = np.linalg.eigh(np.cov(vertices.T))[1][:, 0]
    thickness = np.ptp(vertices @ min_variance_axis)
    if thickness < MIN_MESH_THICKNESS:
        raise InputError(
            f"the mesh is flat: its normalized thickness is {thickness:.2g}, expected at least {MIN_MESH_THICKNESS:g}"
        )


def _sample_sdf_queries(
    rng: np.random.Generator, sdf_grid: SignedDistanceGrid, surface: Float[np.ndarray, "samples 6"], query_count: int
) -> Float[np.ndarray, "queries 4"]:
    """Returns positions, uniform or near `surface`, each followed by its signed distance, which is positive inside."""
    points = surface[:, :3]
    normals = surface[:, 3:]
    anchor_points = rng.choice(points, query_count)
    noise = rng.normal(size=(query_count, 3)) * rng.choice(QUERY_NOISE_STDS, (query_count, 1))
    uniform_positions = rng.uniform(-QUERY_BOUND, QUERY_BOUND, (query_count, 3))
    is_uniform = rng.random((query_count, 1)) < UNIFORM_QUERY_FRACTION
    positions = np.where(is_uniform, uniform_positions, anchor_points + noise).astype(np.float32)
    point_distances, indices = map(np.asarray, nearest(positions, points))
    # Near the surface the sample spacing dominates the point distance, so the tangent plane is more accurate.
    plane_distances = np.abs(((positions - points[indices]) * normals[indices]).sum(1))
    grid_sdf = sdf_grid.sample_sdf(positions)
    distances = np.where(abs(grid_sdf) < sdf_grid.cell_size / 2, plane_distances, point_distances)
    return np.column_stack([positions, np.sign(grid_sdf) * distances])


def _compute_depth_offsets(poses: Float[np.ndarray, "views 4 4"]) -> Float[np.ndarray, "views 1 1"]:
    """Returns what is subtracted from each view's depths for storage: 0, unless it is farther than TRELLIS's views."""
    origin_depths = -(poses[:, :3, 2] * poses[:, :3, 3]).sum(1)
    return np.maximum(np.round(origin_depths - TRELLIS_CAMERA_DISTANCE), 0).astype(np.float32)[:, None, None]


def _quantize_depth(
    depth: Float[np.ndarray, "size size"], depth_offset: Float[np.ndarray, "1 1"]
) -> UInt16[np.ndarray, "size size"]:
    # OpenCV rounds and saturates in one pass, so the background stays 0.
    bias = -DEPTH_LEVELS_PER_UNIT * depth_offset.item()
    return cv2.addWeighted(depth, DEPTH_LEVELS_PER_UNIT, depth, 0, bias, dtype=cv2.CV_16U)
