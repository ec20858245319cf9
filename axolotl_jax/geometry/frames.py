"""The similarity transform between the user's world coordinates and the model frame.

In the model frame +Y is up, and the complete object's bounding box is centered with its longest side spanning [-1, 1].
Frames are stored on the host in float64, so that a scene far from its origin loses no precision.
"""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.arrays import Array
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import Cameras

# The unit vector of each signed axis name. Searches over the axes break ties in this order, so +y is preferred.
AXIS_VECTORS = {
    f"{prefix}{name}": np.eye(3)["xyz".index(name)] * sign for name in "yzx" for prefix, sign in (("+", 1), ("-", -1))
}


@dataclass(frozen=True, eq=False)
class Frame:
    """A similarity transform: model = scale · rotation · (world − center). The default is the identity."""

    center: Float[np.ndarray, "3"] = field(default_factory=lambda: np.zeros(3))
    """The origin of the model frame, in world coordinates."""
    scale: float = 1.0
    """Model units per world unit."""
    rotation: Float[np.ndarray, "3 3"] = field(default_factory=lambda: np.eye(3))
    """The world-to-model rotation."""

    @classmethod
    def from_bounding_box(
        cls, points: Float[Array, "points 3"], rotation: Float[np.ndarray, "3 3"] | None = None
    ) -> Frame:
        """Returns the frame with `rotation` in which the bounding box of `points` is centered and spans [-1, 1]."""
        rotation = np.eye(3) if rotation is None else rotation
        rotated = rotation @ np.asarray(points, np.float64).T
        lower = rotated.min(1)
        upper = rotated.max(1)
        if not (upper > lower).any():
            raise InputError(f"all {len(points)} points coincide, so their bounding box has no extent")
        return cls((lower + upper) / 2 @ rotation, float(2 / (upper - lower).max()), rotation)

    @classmethod
    def from_mirror_plane(cls, normal: Float[np.ndarray, "3"], offset: float) -> Frame:
        """Returns the reflection in the plane `x @ normal == offset`, whose `normal` has unit length."""
        return cls(2 * offset * normal, 1.0, np.eye(3) - 2 * np.outer(normal, normal))

    def to_model(self, points: Float[Array, "*points 3"]) -> Float[np.ndarray, "*points 3"]:
        """Returns world `points` in the model frame."""
        return (np.asarray(points) - self.center) @ (self.scale * self.rotation.T)

    def to_world(self, points: Float[Array, "*points 3"]) -> Float[np.ndarray, "*points 3"]:
        """Returns model-frame `points` in world coordinates."""
        return np.asarray(points) @ (self.rotation / self.scale) + self.center

    def inverse(self) -> Frame:
        """Returns the frame whose `to_model` is this frame's `to_world`."""
        return Frame(self.to_model(np.zeros(3)), 1 / self.scale, self.rotation.T)

    def compose(self, other: Frame) -> Frame:
        """Returns the frame whose `to_model` applies this frame first and `other` second."""
        return Frame(self.to_world(other.center), self.scale * other.scale, other.rotation @ self.rotation)

    def plane_to_model(self, point: Float[np.ndarray, "3"], normal: Float[np.ndarray, "3"]) -> Float[np.ndarray, "4"]:
        """Returns the world plane through `point` with unit `normal`, as model-frame coefficients (nx, ny, nz, d).

        d is the signed distance of the origin from the plane, positive on the side of the normal.
        """
        return np.array([*self.rotation @ normal, -self.rotation @ normal @ self.to_model(point)], np.float32)

    def cameras_to_model(self, cameras: Cameras) -> Cameras:
        """Returns world `cameras` in the model frame. Their images are unchanged, and their depths scale by `scale`."""
        poses = np.array(cameras.poses, np.float64)
        poses[..., :3, :3] = self.rotation @ poses[..., :3, :3]
        poses[..., :3, 3] = self.to_model(cameras.centers)
        return Cameras(cameras.intrinsics, poses)


def find_nearest_axis(direction: Float[np.ndarray, "3"]) -> str:
    """Returns the key of `AXIS_VECTORS` whose angle to `direction` is smallest."""
    return max(AXIS_VECTORS, key=lambda axis_name: AXIS_VECTORS[axis_name] @ direction)


def make_upright_rotation(up: str) -> Float[np.ndarray, "3 3"]:
    """Returns the rotation that maps the axis `up`, a key of `AXIS_VECTORS`, to +Y."""
    rotation, _ = Rotation.align_vectors([AXIS_VECTORS["+y"]], [AXIS_VECTORS[up]])
    return rotation.as_matrix().round()
