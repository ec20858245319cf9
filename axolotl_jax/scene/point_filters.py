"""Regions of space as predicates on points: boxes, half-spaces and the visual hull of masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Bool, Float

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.cameras import sample_image_at_points
from axolotl_jax.observation import FREE, OBJECT, UNKNOWN
from axolotl_jax.scene.planes import Plane
from axolotl_jax.scene.view_selection import DecodedView

type PointPredicate = Callable[[Points], Bool[np.ndarray, " points"]]

CHUNK_SIZE = 1 << 18


@dataclass(frozen=True)
class PointFilter:
    """A region of space, defined as a conjunction of predicates.

    Attributes:
        predicates: The predicates that a point must satisfy.
        planes: The ground and the walls around the region, the largest first.
        is_uncertain: Where a point that fails `predicates` may still belong to the object, if anywhere.
    """

    predicates: tuple[PointPredicate, ...] = ()
    planes: tuple[Plane, ...] = ()
    is_uncertain: PointPredicate | None = None

    def compute_mask(self, points: Points) -> Bool[np.ndarray, " points"]:
        """Returns True for each of `points` that satisfies every predicate."""
        keep_mask = np.zeros(len(points), bool)
        for start in range(0, len(points), CHUNK_SIZE):
            indices = np.arange(start, min(start + CHUNK_SIZE, len(points)))
            for predicate in self.predicates:
                indices = indices[predicate(points[indices])]
            keep_mask[indices] = True
        return keep_mask

    def filter_points(self, points: Points) -> Points:
        """Returns the `points` that satisfy every predicate."""
        return points[self.compute_mask(points)]

    def add_predicate(self, predicate: PointPredicate) -> PointFilter:
        """Returns a filter that also requires `predicate`."""
        return replace(self, predicates=(*self.predicates, predicate))

    def add_plane(self, plane: Plane) -> PointFilter:
        """Returns a filter that also requires points to be above `plane`."""
        return replace(self, predicates=(*self.predicates, plane.is_above), planes=(*self.planes, plane))


def make_box_predicate(box: Float[np.ndarray, "2 3"]) -> PointPredicate:
    """Returns a predicate that is True inside `box`, which is given by its minimum and maximum corners."""
    return lambda points: ((points >= box[0]) & (points <= box[1])).all(1)


def make_mask_predicate(views: Sequence[DecodedView]) -> PointPredicate:
    """Returns a predicate that is True inside the visual hull of the masks of `views`.

    Masks are approximate and views may crop the object, so the views vote, and a minority may disagree.
    """
    out_of_view_label = UNKNOWN + 1

    def is_inside_masks(points: Points) -> Bool[np.ndarray, " points"]:
        labels = np.array(
            [sample_image_at_points(view.camera, points, view.images.labels, out_of_view_label)[0] for view in views]
        )
        object_votes = (labels == OBJECT).sum(0)
        free_votes = (labels == FREE).sum(0)
        unknown_votes = (labels == UNKNOWN).sum(0)
        return (object_votes >= np.maximum(4 * free_votes, 1)) & (object_votes + unknown_votes >= len(views) / 2)

    return is_inside_masks


def format_point(point: Float[np.ndarray, "3"]) -> str:
    """Returns the coordinates of `point` as they are typed on the command line."""
    return " ".join(f"{coordinate:.9g}" for coordinate in point)
