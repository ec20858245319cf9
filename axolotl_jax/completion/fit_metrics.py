"""Metrics of the agreement between a mesh and an observation. They need no ground truth."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from axolotl_jax.arrays import tile_rows
from axolotl_jax.geometry import nearest
from axolotl_jax.mesh.components import count_open_edges, label_connected_components
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.observation import FREE, OBJECT, Observation
from axolotl_jax.rendering.rasterizer import rasterize_triangles

QUERY_POINT_COUNT = 4096
SURFACE_SAMPLE_COUNT = 131_072
# In the model frame, whose side is 2, so this is 1% of the object's size.
INLIER_DISTANCE = 0.02
# A mesh below either threshold is reported as not fitting the observation.
MIN_INLIER_FRACTION = 0.6
MIN_SILHOUETTE_IOU = 0.7


@dataclass(frozen=True)
class FitMetrics:
    """The agreement between a mesh and an observation. The field names are keys of `NAME.fit.json`.

    Attributes:
        point_distance: The mean distance from the observed points to the mesh, in world units. None without points.
        silhouette_overlap: For each view, the silhouette IoU over the pixels that are not labeled unknown.
        free_space_violation: For each view, the fraction of the mesh's pixels that are labeled free.
        components: The number of connected components.
        open_edges: The number of boundary edges.
        close_share: The inlier fraction: observed points within 1% of the object's size of the mesh.
    """

    point_distance: float | None
    silhouette_overlap: tuple[float, ...]
    free_space_violation: tuple[float, ...]
    components: int
    open_edges: int
    close_share: float | None = None

    @property
    def selection_score(self) -> float:
        """The inlier fraction plus the mean silhouette IoU, in [0, 2]. It ranks the results of several seeds."""
        return (self.close_share or 0) + float(np.mean(self.silhouette_overlap or [0]))

    @property
    def complaints(self) -> tuple[str, ...]:
        """Warnings for the user if the mesh does not fit the observation, and otherwise an empty tuple."""
        problems = []
        if self.close_share is not None and self.close_share < MIN_INLIER_FRACTION:
            problems.append(
                f"only {self.close_share:.0%} of the points lie within 1% of its size from it "
                f"(expected at least {MIN_INLIER_FRACTION:.0%})"
            )
        low_ious = [iou for iou in self.silhouette_overlap if iou < MIN_SILHOUETTE_IOU]
        if low_ious:
            problems.append(
                f"its silhouette IoU is below {MIN_SILHOUETTE_IOU:.0%} in {len(low_ious)} view(s), "
                f"with a minimum of {min(low_ious):.0%}"
            )
        if not problems:
            return ()
        return (
            f"The mesh does not fit the observation: {', and '.join(problems)}.",
            "Check that the poses, masks and depth are consistent, and that they show one object.",
        )


def compute_fit_metrics(
    vertices: Float[np.ndarray, "vertices 3"],
    faces: Int[np.ndarray, "faces 3"],
    observation: Observation,
    scale: float,
) -> FitMetrics:
    """Returns the fit of a mesh to `observation`, both in the model frame. `scale` is model units per world unit."""
    rng = np.random.default_rng(0)
    triangles = vertices[faces]

    point_distance = None
    inlier_fraction = None
    if observation.points is not None and len(observation.points):
        query_points = tile_rows(rng.permutation(observation.points), QUERY_POINT_COUNT)
        surface_points = sample_surface_points(rng, triangles, SURFACE_SAMPLE_COUNT)
        distances = np.asarray(nearest(query_points, surface_points)[0])
        point_distance = float(distances.mean()) / scale
        inlier_fraction = float((distances < INLIER_DISTANCE).mean())

    silhouette_ious = []
    violation_fractions = []
    if observation.labels is not None and observation.cameras is not None:
        rasters = rasterize_triangles(triangles, observation.cameras, *observation.labels.shape[1:])
        for (depth, _), labels in zip(rasters, observation.labels, strict=True):
            silhouette = depth > 0
            object_mask = labels == OBJECT
            violation_mask = silhouette & (labels == FREE)
            union_area = (object_mask | violation_mask).sum()
            silhouette_ious.append(float((silhouette & object_mask).sum() / union_area) if union_area else 1.0)
            violation_fractions.append(float(violation_mask.sum() / max(silhouette.sum(), 1)))

    return FitMetrics(
        point_distance=point_distance,
        silhouette_overlap=tuple(silhouette_ious),
        free_space_violation=tuple(violation_fractions),
        components=int(label_connected_components(faces).max()) + 1,
        open_edges=count_open_edges(faces),
        close_share=inlier_fraction,
    )
