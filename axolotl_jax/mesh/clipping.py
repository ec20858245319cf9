"""Cuts triangles along the boundary of an implicit region. Lengths are in the model frame.

Whether and where an edge is split depends only on its endpoints, so faces that share an edge remain connected.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from trimesh.triangles import points_to_barycentric

from axolotl_jax.arrays import Points
from axolotl_jax.mesh.sampling import sample_surface

# Positive inside the region.
type SignedDistance = Callable[[Points], Float[np.ndarray, " points"]]
# The position of each corner, followed by its barycentric coordinates in the source face.
type Corners = Float[np.ndarray, "pieces 3 6"]

# Edges that cross the boundary are subdivided to this length, so that the cut follows a curved boundary.
MAX_CROSSING_EDGE_LENGTH = 0.05
SUBDIVISION_ROUND_COUNT = 6
EDGE_SAMPLE_FRACTIONS = np.linspace(0, 1, 33)
SURFACE_SAMPLE_COUNT = 60_000
BISECTION_STEP_COUNT = 12
# A cut stays this fraction of an edge away from its endpoints, so that no vertices coincide.
MIN_CUT_FRACTION = 0.05


class FacePieces(NamedTuple):
    """Triangles that each lie in one face of a source mesh."""

    face_indices: Int[np.ndarray, " pieces"]
    barycentrics: Float[np.ndarray, "pieces 3 3"]  # Of each corner. The identity for a whole face.

    @classmethod
    def from_faces(cls, face_indices: Int[np.ndarray, " pieces"]) -> FacePieces:
        """Returns the whole faces `face_indices`."""
        return cls(face_indices, np.broadcast_to(np.eye(3), (len(face_indices), 3, 3)))

    def take(self, mask: Bool[np.ndarray, " pieces"]) -> FacePieces:
        """Returns the pieces that `mask` selects."""
        return FacePieces(self.face_indices[mask], self.barycentrics[mask])

    def interpolate(
        self, corner_values: Float[np.ndarray, "faces 3 channels"]
    ) -> Float[np.ndarray, "pieces 3 channels"]:
        """Returns the source mesh's `corner_values` at the corners of the pieces."""
        return self.barycentrics @ corner_values[self.face_indices]


def clip_triangles(
    triangles: Float[np.ndarray, "faces 3 3"], signed_distance: SignedDistance
) -> tuple[FacePieces, Float[np.ndarray, "pieces 3 3"]]:
    """Returns `(pieces, piece_triangles)`: the part of `triangles` where `signed_distance` is not positive.

    A face that does not intersect the region is one piece. The pieces are in the order of their source faces.
    """
    corners = np.concatenate([triangles, np.broadcast_to(np.eye(3), triangles.shape)], 2)
    corners, face_indices = _insert_interior_vertices(corners, signed_distance)
    corners, face_indices = _subdivide_crossing_edges(corners, face_indices, signed_distance)

    is_inside = _evaluate_at_corners(signed_distance, corners) > 0
    inside_counts = is_inside.sum(1)
    pieces = [(corners[inside_counts == 0], face_indices[inside_counts == 0])]
    # After the rotation, the first corner is the only one on its side of the boundary.
    mask = inside_counts == 1
    a, b, c = _rotate_corners(corners[mask], is_inside[mask].argmax(1))
    ab, ac = _find_crossings(a, b, signed_distance), _find_crossings(a, c, signed_distance)
    pieces += [(np.stack(piece, 1), face_indices[mask]) for piece in ((ab, b, c), (ab, c, ac))]
    mask = inside_counts == 2
    a, b, c = _rotate_corners(corners[mask], is_inside[mask].argmin(1))
    ab, ac = _find_crossings(b, a, signed_distance), _find_crossings(c, a, signed_distance)
    pieces.append((np.stack([a, ab, ac], 1), face_indices[mask]))

    corners, face_indices = map(np.concatenate, zip(*pieces, strict=True))
    order = np.argsort(face_indices, kind="stable")
    return FacePieces(face_indices[order], corners[order, :, 3:]), corners[order, :, :3]


def _evaluate_at_corners(signed_distance: SignedDistance, corners: Corners) -> Float[np.ndarray, "pieces 3"]:
    return signed_distance(corners[..., :3].reshape(-1, 3)).reshape(-1, 3)


def _rotate_corners(
    corners: Float[np.ndarray, "pieces 3 *channels"], first_indices: Int[np.ndarray, " pieces"]
) -> Float[np.ndarray, "3 pieces *channels"]:
    """Returns the three corners of each triangle, starting at `first_indices`."""
    return corners[np.arange(len(corners)), (first_indices + np.arange(3)[:, None]) % 3]


def _insert_interior_vertices(
    corners: Corners, signed_distance: SignedDistance
) -> tuple[Corners, Int[np.ndarray, " pieces"]]:
    """Splits each large face that the region intersects between its corners, at its deepest point in the region."""
    triangles = corners[..., :3]
    is_large = np.ptp(triangles, axis=1).max(1) > MAX_CROSSING_EDGE_LENGTH
    is_candidate = is_large & (_evaluate_at_corners(signed_distance, corners) <= 0).all(1)
    samples = sample_surface(np.random.default_rng(0), triangles, SURFACE_SAMPLE_COUNT)
    depths = signed_distance(samples.points)
    sample_indices = np.flatnonzero((depths > 0) & is_candidate[samples.face_indices])
    sample_indices = sample_indices[np.argsort(-depths[sample_indices])]
    split_indices, first_occurrences = np.unique(samples.face_indices[sample_indices], return_index=True)
    points = samples.points[sample_indices[first_occurrences]]
    centers = np.concatenate([points, points_to_barycentric(triangles[split_indices], points)], 1)
    a, b, c = corners[split_indices].swapaxes(0, 1)
    fans = [np.stack([start, end, centers], 1) for start, end in ((a, b), (b, c), (c, a))]
    whole_indices = np.setdiff1d(np.arange(len(corners)), split_indices)
    return np.concatenate([corners[whole_indices], *fans]), np.concatenate([whole_indices, np.tile(split_indices, 3)])


def _subdivide_crossing_edges(
    corners: Corners, face_indices: Int[np.ndarray, " pieces"], signed_distance: SignedDistance
) -> tuple[Corners, Int[np.ndarray, " pieces"]]:
    """Bisects the edges that cross the boundary and exceed `MAX_CROSSING_EDGE_LENGTH`, for a fixed number of rounds."""
    finished = []
    for _ in range(SUBDIVISION_ROUND_COUNT):
        starts = corners[..., :3]
        ends = np.roll(starts, -1, 1)
        lengths = np.linalg.norm(ends - starts, axis=2)
        is_split = lengths > MAX_CROSSING_EDGE_LENGTH
        fractions = EDGE_SAMPLE_FRACTIONS[:, None, None]
        points = (1 - fractions) * starts[is_split] + fractions * ends[is_split]
        is_inside = signed_distance(points.reshape(-1, 3)).reshape(points.shape[:2]) > 0
        is_split[is_split] = is_inside.any(0) & ~is_inside.all(0)
        is_active = is_split.any(1)
        finished.append((corners[~is_active], face_indices[~is_active]))
        corners, face_indices = _bisect_edges(
            corners[is_active], face_indices[is_active], (lengths * is_split)[is_active]
        )
    corners, face_indices = map(np.concatenate, zip(*finished, (corners, face_indices), strict=True))
    return corners, face_indices


def _bisect_edges(
    corners: Corners, face_indices: Int[np.ndarray, " pieces"], priorities: Float[np.ndarray, "pieces 3"]
) -> tuple[Corners, Int[np.ndarray, " new_pieces"]]:
    """Bisects the edge that starts at each corner if its entry of `priorities` is positive, the highest first."""
    while priorities.any():
        mask = priorities.any(1)
        first_indices = priorities[mask].argmax(1)
        a, b, c = _rotate_corners(corners[mask], first_indices)
        _, bc, ca = _rotate_corners(priorities[mask], first_indices)
        midpoints = (a + b) / 2
        zeros = np.zeros(len(a))
        corners = np.concatenate([corners[~mask], np.stack([a, midpoints, c], 1), np.stack([midpoints, b, c], 1)])
        priorities = np.concatenate(
            [priorities[~mask], np.stack([zeros, zeros, ca], 1), np.stack([zeros, bc, zeros], 1)]
        )
        face_indices = np.concatenate([face_indices[~mask], np.tile(face_indices[mask], 2)])
    return corners, face_indices


def _find_crossings(
    inside: Float[np.ndarray, "edges 6"], outside: Float[np.ndarray, "edges 6"], signed_distance: SignedDistance
) -> Float[np.ndarray, "edges 6"]:
    """Returns the point at which each edge from `inside` to `outside` crosses the boundary."""
    fractions = np.full((len(inside), 1), 0.5)
    for step in range(BISECTION_STEP_COUNT):
        is_inside = signed_distance((inside + fractions * (outside - inside))[:, :3]) > 0
        fractions += np.where(is_inside[:, None], 1, -1) * 0.5 ** (step + 2)
    return inside + fractions.clip(MIN_CUT_FRACTION, 1 - MIN_CUT_FRACTION) * (outside - inside)
