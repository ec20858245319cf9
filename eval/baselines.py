"""Non-learned completion baselines. Each returns triangles or points in the model frame."""

import threading
from collections.abc import Callable
from types import ModuleType

import numpy as np
from jaxtyping import Float
from scipy.spatial import ConvexHull, QhullError

from axolotl_jax.completion.constraints import is_free_space
from axolotl_jax.errors import InputError, NoSurfaceError, require_extra
from axolotl_jax.eval.cases import EvalCase
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.marching_cubes import extract_closed_surface
from axolotl_jax.io.capture import Capture
from axolotl_jax.observation import Observation
from axolotl_jax.observation.downsampling import downsample_points, select_downsample_indices
from axolotl_jax.scene import observe_capture

type PredictedShape = Float[np.ndarray, "faces 3 3"] | Float[np.ndarray, "points 3"]

# The number of input points that the paper gives to every method.
INPUT_POINT_COUNT = 8192
CARVING_RESOLUTION = 96
POISSON_OCTREE_DEPTH = 7
DENSE_POISSON_OCTREE_DEPTH = 8
NORMAL_NEIGHBOR_COUNT = 20
# Open3D's Poisson solver has global state.
_POISSON_LOCK = threading.Lock()


def downsample_observed_points(case: EvalCase) -> PredictedShape:
    """Returns at most `get_max_point_count(case)` of the observed points of `case`."""
    return downsample_points(_require_points(case.observation), get_max_point_count(case))


def get_max_point_count(case: EvalCase) -> int:
    """Returns the maximum number of points that a method receives: all of a dense cloud, or the paper's number."""
    return case.scenario.cloud.point_count if case.scenario.cloud else INPUT_POINT_COUNT


def compute_convex_hull(case: EvalCase) -> PredictedShape:
    """Returns the triangles of the convex hull of the observed points of `case`."""
    points = _require_points(case.observation).astype(np.float64)
    try:
        # QJ perturbs the input, so that coplanar points also have a hull.
        return points[ConvexHull(points, qhull_options="QJ").simplices]
    except QhullError as error:
        raise NoSurfaceError(f"Qhull cannot compute the convex hull of {len(points)} points") from error


def carve_space(case: EvalCase) -> PredictedShape:
    """Returns the triangles of the model frame's cube, minus the free space observed in `case` (space carving)."""
    observation = case.observation
    if observation.cameras is None:
        raise InputError("space carving requires views, but the observation has no cameras")
    frame = Frame()
    if not case.scenario.true_frame:
        capture = Capture.from_observation(observation, Frame())
        frame = observe_capture(capture, "+y", denoising=False, view_count=observation.view_count).frame

    grid_shape = (CARVING_RESOLUTION,) * 3
    cell_size = 2 / CARVING_RESOLUTION
    cell_centers = (np.indices(grid_shape).reshape(3, -1).T + 0.5) * cell_size - 1
    occupancy = ~is_free_space(observation, frame.to_world(cell_centers).astype(np.float32)).reshape(grid_shape)
    if not occupancy.any():
        raise NoSurfaceError("space carving removed every cell of the grid")
    vertices, faces = extract_closed_surface(occupancy - np.float32(0.5), cell_size, cell_size / 2 - 1, -0.5)
    return frame.to_world(vertices)[faces]


def reconstruct_poisson_surface(case: EvalCase) -> PredictedShape:
    """Returns the triangles of Open3D's screened Poisson reconstruction of the observed points of `case`.

    Each normal is oriented toward the camera that observed its point, or for a dense cloud to the outside of the
    true surface, as a scanner would know. Otherwise the orientation is propagated along a minimum spanning tree.
    """
    open3d = import_open3d()
    observation = case.observation
    all_points = _require_points(observation)
    point_indices = select_downsample_indices(all_points, get_max_point_count(case))
    octree_depth = DENSE_POISSON_OCTREE_DEPTH if case.scenario.cloud else POISSON_OCTREE_DEPTH
    points = all_points[point_indices].astype(np.float64)
    if len(points) < NORMAL_NEIGHBOR_COUNT:
        raise NoSurfaceError(f"normal estimation requires at least {NORMAL_NEIGHBOR_COUNT} points, got {len(points)}")

    cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))
    if observation.depths is not None and observation.cameras is not None:
        point_counts_per_view = (observation.depths > 0).sum((1, 2))
        camera_centers = np.repeat(observation.cameras.centers, point_counts_per_view, 0)[point_indices]
        cloud.normals = open3d.utility.Vector3dVector(camera_centers - points)
    elif case.true_normals is not None:
        cloud.normals = open3d.utility.Vector3dVector(case.true_normals[point_indices])
    try:
        with _POISSON_LOCK, open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
            # `estimate_normals` preserves the orientation of existing normals.
            is_oriented = cloud.has_normals()
            cloud.estimate_normals(open3d.geometry.KDTreeSearchParamKNN(NORMAL_NEIGHBOR_COUNT))
            if not is_oriented:
                cloud.orient_normals_consistent_tangent_plane(NORMAL_NEIGHBOR_COUNT)
            # The solver is nondeterministic with more than one thread.
            mesh, _ = open3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, octree_depth, n_threads=1)
    except RuntimeError as error:
        raise NoSurfaceError("Poisson reconstruction failed on the observed points") from error
    return np.asarray(mesh.vertices)[np.asarray(mesh.triangles)]


def import_open3d() -> ModuleType:
    """Returns the `open3d` module. Raises `MissingExtraError` if it cannot be imported."""
    with require_extra("poisson"):
        import open3d
    return open3d


def _require_points(observation: Observation) -> Float[np.ndarray, "points 3"]:
    if observation.points is None:
        raise InputError("this baseline requires points, but the observation has none")
    return observation.points


BASELINES: dict[str, Callable[[EvalCase], PredictedShape]] = {
    "points": downsample_observed_points,
    "hull": compute_convex_hull,
    "carving": carve_space,
    "poisson": reconstruct_poisson_surface,
}
