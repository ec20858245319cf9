"""The paper's metrics for meshes (section 4.2.2): F-score, Chamfer distance and voxel IoU.

Where the paper leaves a definition open, `DEFINITIONS` states the only one that is consistent with its reported values.
The metrics are computed on surface samples by `geometry/point_metrics.py`.
"""

import numpy as np
from jaxtyping import Float

from axolotl_jax.arrays import Array
from axolotl_jax.errors import InputError
from axolotl_jax.eval.surface_metrics import FINE_F_SCORE_THRESHOLD, RECALL_THRESHOLDS, SurfaceIndex, score_surfaces
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.platform_dispatch import map_in_threads
from axolotl_jax.geometry.point_metrics import (
    F_SCORE_THRESHOLD,
    ICP_SOURCE_POINT_COUNT,
    ICP_TARGET_POINT_COUNT,
    METRIC_NAMES,
    VOXEL_RESOLUTION,
    Scores,
    estimate_icp_transform,
    score_points,
)
from axolotl_jax.geometry.registration import transform_points
from axolotl_jax.io.mesh_reader import MeshLike, get_triangles
from axolotl_jax.mesh.components import find_outer_faces
from axolotl_jax.mesh.sampling import sample_surface_points

DEFAULT_SAMPLE_COUNT = 1_000_000
MAX_SAMPLE_COUNT = 100_000_000
# In the ground truth's model frame. Beyond this, squared distances approach the range of float32.
MAX_ABS_COORDINATE = 1e12
# F-score, precision, recall, Chamfer distance and voxel IoU: the leading columns of results.csv and differences.csv.
PRIMARY_METRIC_NAMES = METRIC_NAMES[:5]
# The diagonal of [-1, 1]³, which no prediction inside that cube can exceed.
FAILURE_DISTANCE = round(2 * 3**0.5, 6)
DEFINITIONS = {
    "frame": (
        "Both meshes are transformed by the similarity that centers the ground truth and scales its longest side to "
        "[-1, 1]. With own_boxes, the prediction is normalized by its own bounding box."
    ),
    "surface": "Points are sampled uniformly by area, excluding components that lie 95% inside others.",
    "icp": (
        f"Rigid point-to-point ICP from the prediction's given pose: {ICP_SOURCE_POINT_COUNT:,} predicted points "
        f"against {ICP_TARGET_POINT_COUNT:,} ground-truth points, for up to 50 iterations."
    ),
    "precision": f"The fraction of predicted points within {F_SCORE_THRESHOLD} of a ground-truth point.",
    "recall": f"The fraction of ground-truth points within {F_SCORE_THRESHOLD} of a predicted point.",
    "f_score": "The harmonic mean of precision and recall.",
    "accuracy": "The mean distance from each predicted point to the nearest ground-truth point.",
    "completeness": "The mean distance from each ground-truth point to the nearest predicted point.",
    "chamfer": "The Chamfer distance: the mean of accuracy and completeness, not squared. Tables show it times 10.",
    "voxel_iou": f"The IoU of the voxels that the surfaces intersect, with {VOXEL_RESOLUTION} voxels across [-1, 1].",
    "solid_iou": "The voxel IoU after morphological closing and filling of the voxels enclosed along all three axes.",
    "f_score_fine": f"The F-score at {FINE_F_SCORE_THRESHOLD}, on distances from points to the other mesh's triangles.",
    "normal_consistency": (
        "The mean absolute cosine between the normal of a surface point and that of the nearest face of the other "
        "mesh, averaged over both directions."
    ),
    "cut_recall": f"The fraction of the cut-off surface within {RECALL_THRESHOLDS['cut_recall']} of the prediction.",
    "hole_recall": f"The fraction of the surface in holes within {RECALL_THRESHOLDS['hole_recall']} of the prediction.",
    "detail_recall": (
        f"The fraction of a dense cloud's points within {RECALL_THRESHOLDS['detail_recall']} of the predicted surface."
    ),
    "failure": (
        f"A failed or missing prediction counts in every mean: as {FAILURE_DISTANCE:.3f}, the diagonal of the cube, in "
        "each distance, and as 0 in every other metric."
    ),
    "interval": "The 95% confidence interval of the mean over objects, from Student's t-distribution.",
}


def score(
    prediction: MeshLike,
    truth: MeshLike,
    icp: bool = True,
    samples: int = DEFAULT_SAMPLE_COUNT,
    own_boxes: bool = False,
) -> Scores:
    """Returns the F-score, Chamfer distance, voxel IoU and normal consistency of a predicted mesh, among others.

    Args:
        prediction: A mesh, or the path of a mesh file.
        truth: The ground-truth mesh, or its path. Both meshes are transformed by the similarity that normalizes it to
            [-1, 1], so an error in scale is penalized.
        icp: Whether to align the prediction with rigid ICP first.
        samples: The number of points sampled on each surface.
        own_boxes: Whether to normalize each mesh by its own bounding box instead.
    """
    if not 0 < samples <= MAX_SAMPLE_COUNT:
        raise InputError(f"samples must be from 1 to {MAX_SAMPLE_COUNT:,}, got {samples}")
    predicted_triangles = get_triangles(prediction, "the prediction")
    true_triangles = get_triangles(truth, "the truth")
    true_frame = Frame.from_bounding_box(true_triangles.reshape(-1, 3))
    predicted_frame = Frame.from_bounding_box(predicted_triangles.reshape(-1, 3)) if own_boxes else true_frame
    predicted_triangles, true_triangles = map_in_threads(
        select_outer_triangles, [predicted_frame.to_model(predicted_triangles), true_frame.to_model(true_triangles)]
    )
    predicted_points, true_points = map_in_threads(
        sample_surface_points, np.random.default_rng(0).spawn(2), [predicted_triangles, true_triangles], [samples] * 2
    )
    if icp:
        transform = estimate_icp_transform(predicted_points, true_points)
        predicted_points = transform_points(predicted_points, transform)
        predicted_triangles = transform_shape(predicted_triangles, transform)
    surface_scores = score_surfaces(*map_in_threads(SurfaceIndex, [predicted_triangles, true_triangles]))
    return score_points(predicted_points, true_points, icp=False) | surface_scores


def transform_shape(
    shape: Float[np.ndarray, "*points 3"], transform: Float[Array, "3 4"]
) -> Float[np.ndarray, "*points 3"]:
    """Returns the triangles or points `shape` after `transform`. NumPy avoids a compilation for each face count."""
    matrix = np.asarray(transform, np.float64)
    return shape @ matrix[:, :3].T + matrix[:, 3]


def sample_outer_surface(
    rng: np.random.Generator, triangles: Float[np.ndarray, "faces 3 3"], point_count: int
) -> Float[np.ndarray, "points 3"]:
    """Returns `point_count` area-uniform samples of `select_outer_triangles(triangles)`."""
    return sample_surface_points(rng, select_outer_triangles(triangles), point_count)


def select_outer_triangles(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "outer_faces 3 3"]:
    """Returns `triangles`, which are in the ground truth's model frame, without components that lie inside others."""
    max_abs_coordinate = abs(triangles).max()
    if not max_abs_coordinate < MAX_ABS_COORDINATE:
        raise InputError(
            f"the mesh has a coordinate of magnitude {max_abs_coordinate:g} in the ground truth's model frame, "
            f"expected less than {MAX_ABS_COORDINATE:g}"
        )
    return triangles[find_outer_faces(triangles)]
