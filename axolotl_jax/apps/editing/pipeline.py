"""The editing pipeline: select the region, complete the mesh from what lies outside it, and blend the two."""

from dataclasses import dataclass, replace

import jax
import numpy as np
import trimesh
from jaxtyping import Float
from numpy.typing import ArrayLike

from axolotl_jax.apps.editing.blending import blend_meshes, fill_open_interior, select_exterior_points
from axolotl_jax.apps.editing.inflation import inflate_uncovered_pixels
from axolotl_jax.apps.editing.painting import PaintedView, Painting
from axolotl_jax.apps.editing.regions import EditRegion
from axolotl_jax.apps.editing.splicing import remesh_blended, splice_region
from axolotl_jax.arrays import Points
from axolotl_jax.completion.model import Model
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import TRELLIS_CAMERA_DISTANCE, back_project_depth, look_at
from axolotl_jax.geometry.frames import make_upright_rotation
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.io.capture import parse_box_corners
from axolotl_jax.io.mesh_reader import MeshLike
from axolotl_jax.io.source_reader import to_source_mesh
from axolotl_jax.mesh.assembly import SourceMesh
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.proximity import ProximityQuery
from axolotl_jax.mesh.sampling import SurfaceSamples, sample_surface
from axolotl_jax.mesh.sdf import SignedDistanceGrid, compute_sdf_grid
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.observation.rectification import rectify_view
from axolotl_jax.rendering import render_mesh
from axolotl_jax.rendering.rasterizer import rasterize_triangles
from axolotl_jax.scene.observe import MIN_VIEW_SIZE
from axolotl_jax.scene.orientation import check_axes

# Distances, in the model frame.
REGION_MARGIN = 0.005  # Dilation of the region, so that it includes a cut that lies exactly on its boundary.
MAX_REGION_TO_SURFACE_DISTANCE = 0.03
DRIFT_TOLERANCE = 0.01

SURFACE_SAMPLE_COUNT = 60_000
MAX_INFLATED_POINT_COUNT = SURFACE_SAMPLE_COUNT // 4
MIN_CONTEXT_POINT_COUNT = 200
MAX_DRIFT_SAMPLE_COUNT = 20_000
COARSE_SDF_RESOLUTION = 96
# No two are opposite, and none is parallel to an axis, from which a box would show only one face.
CAMERA_DIRECTIONS = np.array(
    [[1, 0.6, 1], [-1, 0.6, -0.8], [-1, -0.4, 1], [1, -0.4, -1], [-0.2, 1, 0.4], [0.3, -1, 0.2]]
)


@dataclass(frozen=True)
class Drift:
    """Bidirectional distances between the original and edited surfaces outside the region, excluding interior faces.

    Attributes:
        mean: Mean distance, in the mesh's units.
        percentile_99: 99th percentile of the distances, in the mesh's units.
        share_within: Fraction of the distances below `DRIFT_TOLERANCE`, which is 0.5% of the mesh's size.
    """

    mean: float
    percentile_99: float
    share_within: float


@dataclass(frozen=True, eq=False)
class EditResult:
    """The result of `edit`.

    Attributes:
        mesh: The welded edited mesh, in the coordinate frame and units of the original. `write_mesh` writes it with the
            original's materials and textures.
        drift: How far the surface moved outside the region.
        region_share: Fraction of the original surface that lies inside the region.
        observation: The model's input, in `frame`.
        frame: Maps the mesh's coordinates to the model frame of `observation`.
        is_remeshed: Whether the faces outside the region were replaced too, and textures became vertex colors.
    """

    mesh: trimesh.Trimesh
    drift: Drift
    region_share: float
    observation: Observation
    frame: Frame
    is_remeshed: bool


def edit(
    model: Model,
    mesh: MeshLike | TexturedMesh | SourceMesh,
    box: ArrayLike | None = None,
    painting: Painting | None = None,
    seed: int = 0,
    up: str = "+y",
    faces: int | None = None,
    remesh: bool = False,
) -> EditResult:
    """Regenerates one region of `mesh`, and preserves its faces, UVs, materials and textures elsewhere.

    Args:
        model: The completion model.
        mesh: A mesh, or the path of a mesh file.
        box: Two opposite corners of the region, in the mesh's coordinates. Excludes `painting`.
        painting: An image of the target shape, whose mask defines the region. Excludes `box`.
        seed: Random seed of the sampler.
        up: Up axis of `mesh`.
        faces: Maximum face count of the result. It implies `remesh` if the preserved faces leave too few.
        remesh: Whether to replace the whole surface with one watertight, manifold mesh that has vertex colors.

    Raises:
        InputError: If the region does not touch the surface, or covers almost all of it.
    """
    model.check_can_complete()
    if (box is None) == (painting is None):
        raise InputError(f"expected exactly one of `box` and `painting`, got {'neither' if box is None else 'both'}")
    check_axes(up, None)
    source = to_source_mesh(mesh)
    world_mesh = source.textured
    mesh_frame = Frame.from_bounding_box(world_mesh.triangles.reshape(-1, 3), make_upright_rotation(up))
    original = world_mesh.transform_to_frame(mesh_frame)
    capped_triangles = cap_holes(original.triangles)
    sdf_grid = compute_sdf_grid(capped_triangles, COARSE_SDF_RESOLUTION)
    samples = sample_surface(np.random.default_rng(0), capped_triangles, SURFACE_SAMPLE_COUNT)

    # Select the region, and the surface points outside it that condition the model.
    painted_view = None
    if painting:
        region, painted_view = painting.compute_region(original, mesh_frame)
        # Mirroring would restore geometry that was erased on one side only.
        model = model.with_sampling(symmetry=False)
    else:
        region = EditRegion.from_box(parse_box_corners("box", np.asarray(box)), mesh_frame, samples.points)
    region = region.dilate(REGION_MARGIN)
    region_name = "mask" if painting else "box"
    if region.signed_distance(samples.points).max() < -MAX_REGION_TO_SURFACE_DISTANCE:
        raise InputError(f"{region_name} does not intersect the mesh surface, which spans {_format_bounds(world_mesh)}")
    region_mask = region.evaluate_on_grid(sdf_grid.node_coordinates) > -sdf_grid.cell_size
    exterior_points = select_exterior_points(fill_open_interior(sdf_grid, region_mask, samples), samples)
    context_points = exterior_points[region.signed_distance(exterior_points) < 0]
    if len(context_points) < MIN_CONTEXT_POINT_COUNT:
        raise InputError(
            f"{region_name} covers the whole mesh: {len(context_points)} surface samples lie outside it, "
            f"expected at least {MIN_CONTEXT_POINT_COUNT}"
        )
    region_fraction = 1 - len(context_points) / len(exterior_points)

    # Depth that is rendered through a hole would mark the inside of the mesh as free space.
    caps = TexturedMesh.from_triangles(capped_triangles[len(original.triangles) :])
    capped = TexturedMesh.concatenate([original, caps])

    # The model frame depends on the extent of the generated shape, so a first pass estimates that extent.
    frame = Frame.from_bounding_box(np.concatenate([context_points, region.extent_points]))
    first_pass_triangles, _ = _generate_shape(model, capped, context_points, region, painted_view, frame, seed)
    if painted_view:
        painted_view, inflated_points = inflate_uncovered_pixels(painted_view, first_pass_triangles)
        context_points = np.concatenate([context_points, subsample_points(inflated_points, MAX_INFLATED_POINT_COUNT)])
    first_pass_points = first_pass_triangles[:, 0]
    points_in_region = first_pass_points[region.signed_distance(first_pass_points) > 0]
    frame = Frame.from_bounding_box(np.concatenate([context_points, points_in_region]))
    generated_triangles, observation = _generate_shape(model, capped, context_points, region, painted_view, frame, seed)

    # Blend in a frame that contains both shapes.
    blend_frame = Frame.from_bounding_box(np.concatenate([original.triangles, generated_triangles]).reshape(-1, 3))
    original = original.transform_to_frame(blend_frame)
    region = region.transform_to_frame(blend_frame)
    if painted_view:
        painted_view = painted_view._replace(camera=blend_frame.cameras_to_model(painted_view.camera))
    original_surface = ProximityQuery(blend_frame.to_model(capped_triangles))
    blended = blend_meshes(original_surface, ProximityQuery(blend_frame.to_model(generated_triangles)), region)
    output_frame = mesh_frame.compose(blend_frame)
    edited_mesh = None if remesh else splice_region(source, output_frame, blended, region, painted_view, faces)
    is_remeshed = edited_mesh is None
    if edited_mesh is None:
        edited_mesh = remesh_blended(original, output_frame, blended, region, painted_view, faces)

    undilated_region = region.dilate(-REGION_MARGIN * blend_frame.scale)
    edited_surface = ProximityQuery(output_frame.to_model(edited_mesh.triangles))
    distances = _compute_drift_distances(
        original_surface, len(original.triangles), edited_surface, blended.original_grid, undilated_region
    )
    distances /= blend_frame.scale
    drift = Drift(
        mean=distances.mean() / mesh_frame.scale,
        percentile_99=np.percentile(distances, 99) / mesh_frame.scale,
        share_within=float((distances < DRIFT_TOLERANCE).mean()),
    )
    return EditResult(edited_mesh, drift, region_fraction, observation, mesh_frame.compose(frame), is_remeshed)


def _generate_shape(
    model: Model,
    mesh: TexturedMesh,
    context_points: Points,
    region: EditRegion,
    painted_view: PaintedView | None,
    frame: Frame,
    seed: int,
) -> tuple[Float[np.ndarray, "faces 3 3"], Observation]:
    """Runs completion in `frame`. Returns the triangles in the coordinates of `mesh`, and the model's input."""
    image_size = max(model.config.conditioner.images.image_size, MIN_VIEW_SIZE)
    observation = _make_edit_observation(mesh, context_points, region, painted_view, frame, image_size)
    result = model.with_sampling(denoising=False).complete(observation, seed, colour=False)
    return frame.to_world(result.mesh.triangles), observation


def _make_edit_observation(
    mesh: TexturedMesh,
    context_points: Points,
    region: EditRegion,
    painted_view: PaintedView | None,
    frame: Frame,
    image_size: int,
) -> Observation:
    """Returns the model's input in `frame`: `context_points`, and views of `mesh` in which `region` is an occluder.

    If there is a `painted_view`, it becomes the first view, with no occluded pixels, and one fewer view is rendered.
    """
    camera_centers = TRELLIS_CAMERA_DISTANCE * CAMERA_DIRECTIONS / np.linalg.norm(CAMERA_DIRECTIONS, axis=1)[:, None]
    if painted_view is not None:
        camera_centers = camera_centers[:-1]
    cameras = look_at(camera_centers, np.zeros((1, 3)), image_size)
    renders = render_mesh(mesh.transform_to_frame(frame), cameras, image_size)
    region = region.transform_to_frame(frame)
    boundary_rasters = rasterize_triangles(region.extract_boundary_triangles(), cameras, image_size, image_size)
    boundary_depths = np.array([depth for depth, _ in boundary_rasters])
    occlusion_mask = (boundary_depths > 0) & ((boundary_depths < renders.depths) | (renders.depths == 0))
    # The mesh may extend beyond the model cube, where the region has no boundary triangles.
    for view_index, depth in enumerate(renders.depths):
        visible_points = back_project_depth(cameras[view_index], depth)
        occlusion_mask[view_index, depth > 0] |= region.signed_distance(visible_points) > 0
    observation = Observation.from_renders(renders, cameras, occlusion_mask, frame.to_model(context_points))
    if painted_view is None:
        return observation

    images, camera = rectify_view(painted_view.images, frame.cameras_to_model(painted_view.camera), image_size)
    first_view = Observation(images.image, images.labels, camera, images.depth * np.float32(frame.scale))
    other_views = replace(observation, points=None)
    all_views = jax.tree.map(lambda first, others: np.concatenate([first[None], others]), first_view, other_views)
    return replace(all_views, points=observation.points)


def _compute_drift_distances(
    capped: ProximityQuery, face_count: int, edited: ProximityQuery, sdf_grid: SignedDistanceGrid, region: EditRegion
) -> Float[np.ndarray, " points"]:
    """Returns the distances from samples of the original to `edited` and the reverse, for samples outside `region`.

    The original is the first `face_count` faces of `capped`. The others cap its holes, whose fills are not drift.
    """

    def select_outside_points(points: Points) -> Points:
        return points[region.signed_distance(points) < 0][:MAX_DRIFT_SAMPLE_COUNT]

    samples = SurfaceSamples(*(array[capped.samples.face_indices < face_count] for array in capped.samples))
    forward = edited.find_closest_points(select_outside_points(select_exterior_points(sdf_grid, samples)))
    backward = capped.find_closest_points(select_outside_points(edited.samples.points))
    return np.concatenate([forward.distances, backward.distances[backward.face_indices < face_count]])


def _format_bounds(mesh: TexturedMesh) -> str:
    """Returns the bounding box of `mesh` as `X0 Y0 Z0 to X1 Y1 Z1`."""
    corners = (mesh.triangles.min((0, 1)), mesh.triangles.max((0, 1)))
    return " to ".join(" ".join(f"{value:.8g}" for value in corner) for corner in corners)
