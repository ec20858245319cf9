"""Estimates an object's up and front directions (appendix C.3 of the paper)."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.arrays import Points
from axolotl_jax.errors import InputError
from axolotl_jax.geometry import Cameras
from axolotl_jax.geometry.frames import AXIS_VECTORS, find_nearest_axis, make_upright_rotation
from axolotl_jax.scene.planes import Plane

type Direction = Float[np.ndarray, "3"]
type CameraRotations = Float[np.ndarray, "views 3 3"]

# An estimated up direction this close to a world axis is snapped to it.
AXIS_SNAP_COSINE = np.cos(np.radians(3))
# Two directions this close count as roughly parallel.
PARALLEL_COSINE = np.cos(np.radians(35))
# Above this sine of the median roll, the cameras were not leveled to the world axis in question.
MAX_ROLL_SINE = 0.08
UP_FIT_ITERATION_COUNT = 5
# An object rests on a plane if its lowest observed points are within this fraction of its size. Its base may be hidden.
MAX_CONTACT_GAP_FRACTION = 0.35
# Cameras determine the up direction if this many are level, and their mean optical axis is shorter than this.
MIN_LEVEL_VIEW_COUNT = 3
MAX_MEAN_AXIS_LENGTH = 0.97


class Orientation(NamedTuple):
    """An object's orientation in the world.

    Attributes:
        rotation: The world-to-model rotation. Its rows are the side, up and front directions in world coordinates.
        assumed: Messages for the user on how the up and front directions were determined.
    """

    rotation: Float[np.ndarray, "3 3"]
    assumed: tuple[str, ...]

    @property
    def up(self) -> str:
        """The name of the world axis nearest to the up direction, such as "+z"."""
        return find_nearest_axis(self.rotation[1])


def make_camera_rotation(azimuth: float, elevation: float, roll: float = 0) -> Float[np.ndarray, "3 3"]:
    """Returns the camera-to-model rotation of a camera at the given angles, which follow Orient Anything V2.

    Args:
        azimuth: In degrees, from the front (+Z) toward +X.
        elevation: In degrees, upward.
        roll: In degrees. It rotates the object counterclockwise in the image.
    """
    return Rotation.from_euler("YXZ", [azimuth, -elevation, -roll], degrees=True).as_matrix() * [1, -1, -1]


def compute_orientation_from_angles(
    camera: Cameras, angles: Float[np.ndarray, "3"], points: Points | None
) -> Orientation:
    """Returns the orientation of an object that `camera` sees at `angles`: azimuth, elevation and roll.

    The angles describe the ray to the centroid of `points`, which need not be the optical axis.
    """
    camera_rotation = np.asarray(camera.rotations)
    if points is not None:
        alignment, _ = Rotation.align_vectors([points.mean(0) - camera.centers], [camera_rotation[:, 2]])
        camera_rotation = alignment.as_matrix() @ camera_rotation
    rotation = make_camera_rotation(*angles) @ camera_rotation.T
    up_text = _format_direction(rotation[1])
    front_text = _format_direction(rotation[2])
    return Orientation(rotation, (f"Up is {up_text} and the front {front_text}, by the given angles.",))


def check_axes(up: str | None, front: str | None) -> None:
    """Raises `InputError` unless each of `up` and `front` is None or the name of an axis, such as "+z"."""
    for parameter_name, axis_name in ("up", up), ("front", front):
        if axis_name is not None and axis_name not in AXIS_VECTORS:
            raise InputError(f"must be one of {', '.join(AXIS_VECTORS)}, got {axis_name!r}", parameter=parameter_name)


def select_ground_plane(
    planes: Sequence[Plane], cameras: Cameras | None, points: Points | None, up: str | None
) -> Plane | None:
    """Returns the most upward-facing of `planes` by `up`.

    Without `up`, the planes that the object's `points` rest on are preferred, and then the most upward-facing by
    `cameras` or, without cameras, the first.
    """
    if not planes:
        return None
    if not up:
        planes = [plane for plane in planes if _is_resting_on(plane, points)] or planes
    if up:
        up_direction = AXIS_VECTORS[up]
    elif cameras is not None:
        up_direction = _compute_mean_camera_up(np.asarray(cameras.rotations))
    else:
        return planes[0]
    return max(planes, key=lambda plane: plane.normal @ up_direction)


def estimate_orientation(
    cameras: Cameras | None,
    ground: Plane | None,
    points: Points | None,
    up: str | None,
    front: str | None,
    is_axis_aligned: bool,
) -> Orientation:
    """Returns the object's orientation, estimating the directions that the user did not provide.

    Args:
        cameras: All cameras of the capture.
        ground: The plane that the object rests on.
        points: The object's points.
        up: The user's vertical world axis.
        front: The user's world axis that the object faces.
        is_axis_aligned: Whether the object is known to be aligned with the world axes.
    """
    if up:
        up_direction = AXIS_VECTORS[up]
        up_source = "as stated"
    else:
        up_direction, up_source = _estimate_up_direction(cameras, ground, points)
    up_axis = find_nearest_axis(up_direction)
    if up_direction @ AXIS_VECTORS[up_axis] > AXIS_SNAP_COSINE or is_axis_aligned:
        up_direction = AXIS_VECTORS[up_axis]
    is_up_on_axis = np.array_equal(up_direction, AXIS_VECTORS[up_axis])

    if front:
        if abs(AXIS_VECTORS[front] @ up_direction) > PARALLEL_COSINE:
            raise InputError(f"the front cannot be {front} when up is {up_axis}: they must not be parallel")
        front_direction = AXIS_VECTORS[front]
        front_source = "as given"
    elif points is None or is_axis_aligned or (is_up_on_axis and ground is None):
        # A world with an exact vertical axis and no ground is synthetic, so its other axes are meaningful too.
        front_direction = make_upright_rotation(up_axis)[2]
        front_source = "by the world's axes"
    else:
        front_direction = _estimate_front_direction(cameras, points, up_direction)
        front_source = "along the object's length"

    side_direction = np.cross(up_direction, front_direction)
    side_direction /= np.linalg.norm(side_direction)
    rotation = np.array([side_direction, up_direction, np.cross(side_direction, up_direction)])
    messages = (
        f"Up is {_format_direction(up_direction)}, {up_source}.",
        f"The front is {_format_direction(rotation[2])}, {front_source}.",
    )
    return Orientation(rotation, messages)


def _estimate_front_direction(cameras: Cameras | None, points: Points, up_direction: Direction) -> Direction:
    """Returns the horizontal principal axis of `points`, signed toward the first camera or else toward (1, 1, 1)."""
    centroid = points.mean(0)
    horizontal_points = (points - centroid) @ (np.eye(3) - np.outer(up_direction, up_direction))
    principal_axis = np.linalg.eigh(horizontal_points.T @ horizontal_points)[1][:, 2]
    reference_direction = np.ones(3) if cameras is None else np.asarray(cameras.centers[0]) - centroid
    return -principal_axis if principal_axis @ reference_direction < 0 else principal_axis


def _estimate_up_direction(
    cameras: Cameras | None, ground: Plane | None, points: Points | None
) -> tuple[Direction, str]:
    """Returns the up direction, and a phrase for the user that names its source."""
    if cameras is None:
        if ground is None:
            return AXIS_VECTORS["+y"], "by default"
        return ground.normal, "from the ground"
    rotations = np.asarray(cameras.rotations, np.float64)
    camera_up = _estimate_up_from_cameras(rotations)
    # A wall's normal points at the cameras. The ground's points up in their images, unless those are sideways.
    # Cameras that face a plane head-on are ambiguous, but looking down on a table is the more common case.
    if ground is not None:
        upward, backward = -(ground.normal @ rotations).mean(0)[1:]
        is_top_down = backward > 0.97 and upward > -0.05
        # A camera on a robot's wrist looks down at any roll, so contact decides unless level cameras contradict it.
        is_support = _is_resting_on(ground, points) and not _are_cameras_level(rotations, camera_up)
        if ground.normal @ camera_up > PARALLEL_COSINE or upward > 0.2 or is_top_down or is_support:
            return ground.normal, "from the ground"
    return camera_up, "from the cameras"


def _is_resting_on(plane: Plane, points: Points | None) -> bool:
    """Returns whether the object's `points` reach down to `plane`."""
    if points is None:
        return False
    clearance = np.percentile(plane.compute_heights(points), 1) - plane.inlier_distance
    return bool(clearance < MAX_CONTACT_GAP_FRACTION * np.ptp(points, axis=0).max())


def _are_cameras_level(rotations: CameraRotations, up_direction: Direction) -> bool:
    """Returns whether several cameras face in different directions, all without roll about `up_direction`."""
    has_several_directions = np.linalg.norm(rotations[:, :, 2].mean(0)) < MAX_MEAN_AXIS_LENGTH
    is_level = _compute_roll_sine(rotations, up_direction) < MAX_ROLL_SINE
    return bool(len(rotations) >= MIN_LEVEL_VIEW_COUNT and has_several_directions and is_level)


def _compute_roll_sine(rotations: CameraRotations, up_direction: Direction) -> float:
    """Returns the sine of the median roll. A photograph may be sideways, so either image axis may be horizontal."""
    return float(np.median(abs(up_direction @ rotations)[:, :2].min(1)))


def _estimate_up_from_cameras(rotations: CameraRotations) -> Direction:
    """Returns the up direction of cameras that tend to be upright, to look down, and to keep an image edge horizontal.

    A world axis is preferred, unless a fitted direction halves the roll.
    """
    compute_roll_sine = partial(_compute_roll_sine, rotations)

    def score_axis(up_direction: Direction) -> float:
        rightward, upward, backward = (up_direction @ rotations * [1, -1, -1]).T
        # Exactly zero roll in every view indicates synthetic renders with this up direction.
        is_exactly_upright = ((abs(rightward) < 1e-4) & (upward > 0)).all()
        return float(upward.mean() + 0.7 * backward.mean() - compute_roll_sine(up_direction) + 3 * is_exactly_upright)

    best_axis = max(AXIS_VECTORS.values(), key=score_axis)
    if compute_roll_sine(best_axis) < MAX_ROLL_SINE or len(rotations) < 2:
        return best_axis

    mean_up = _compute_mean_camera_up(rotations)
    # The first iteration assumes that every image's x axis is horizontal. Later ones take the more horizontal axis.
    axis_indices = np.zeros(len(rotations), int)
    for _ in range(UP_FIT_ITERATION_COUNT):
        horizontal_axes = rotations[np.arange(len(rotations)), :, axis_indices]
        eigenvalues, eigenvectors = np.linalg.eigh(horizontal_axes.T @ horizontal_axes / len(horizontal_axes))
        fitted_up = eigenvectors[:, 0] * (1 if eigenvectors[:, 0] @ mean_up > 0 else -1)
        axis_indices = abs(fitted_up @ rotations)[:, :2].argmin(1)
    is_well_conditioned = eigenvalues[1] > 0.02
    if is_well_conditioned and compute_roll_sine(fitted_up) < compute_roll_sine(best_axis) / 2:
        return fitted_up
    return best_axis


def _compute_mean_camera_up(rotations: CameraRotations) -> Direction:
    """Returns an approximate, unnormalized up direction for cameras that are upright and look slightly down."""
    return -(rotations[:, :, 1] + 0.3 * rotations[:, :, 2]).mean(0)


def _format_direction(direction: Direction) -> str:
    """Returns the name of the axis that equals `direction`, or else its coordinates."""
    axis_name = find_nearest_axis(direction)
    if np.allclose(direction, AXIS_VECTORS[axis_name]):
        return axis_name
    return "({:.2f}, {:.2f}, {:.2f})".format(*direction)
