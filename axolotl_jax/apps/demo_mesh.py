"""The demo object: a toy axolotl made of ellipsoids. It is not in any model's training set."""

from typing import NamedTuple

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

from axolotl_jax.geometry.cameras import TRELLIS_CAMERA_DISTANCE, Cameras, look_at
from axolotl_jax.mesh.textured_mesh import TexturedMesh


class Ellipsoid(NamedTuple):
    """One component of the demo mesh, which is +Y up and faces +Z."""

    center: tuple[float, float, float]
    radii: tuple[float, float, float]
    euler_degrees: tuple[float, float, float]  # Extrinsic rotations about x, y and z.
    color: tuple[float, float, float]


BODY_COLOR = (1.0, 0.74, 0.76)
GILL_COLOR = (0.9, 0.3, 0.45)
FIN_COLOR = (1.0, 0.58, 0.66)
EYE_COLOR = (0.12, 0.1, 0.14)

# Centered on the symmetry plane x = 0.
CENTRAL_ELLIPSOIDS = [
    Ellipsoid((0, 0.12, 0.6), (0.42, 0.3, 0.34), (0, 0, 0), BODY_COLOR),
    Ellipsoid((0, 0, 0.05), (0.28, 0.24, 0.56), (0, 0, 0), BODY_COLOR),
    Ellipsoid((0, 0.1, -0.58), (0.09, 0.25, 0.44), (18, 0, 0), FIN_COLOR),
]
# Each of these is also reflected across x = 0.
MIRRORED_ELLIPSOIDS = [
    Ellipsoid((0.22, 0.2, 0.86), (0.05, 0.05, 0.04), (0, 0, 0), EYE_COLOR),
    Ellipsoid((0.36, 0.42, 0.5), (0.2, 0.07, 0.06), (0, 15, 55), GILL_COLOR),
    Ellipsoid((0.52, 0.26, 0.5), (0.2, 0.07, 0.06), (0, 15, 22), GILL_COLOR),
    Ellipsoid((0.53, 0.06, 0.5), (0.18, 0.07, 0.06), (0, 15, -12), GILL_COLOR),
    Ellipsoid((0.3, -0.2, 0.27), (0.22, 0.09, 0.1), (0, 0, -45), BODY_COLOR),
    Ellipsoid((0.29, -0.2, -0.22), (0.22, 0.09, 0.1), (0, 0, -45), BODY_COLOR),
]
CAMERA_DIRECTIONS = np.array([[0.7, 0.4, 0.6], [-0.35, 0.3, 0.9]])


def make_front_cameras(image_size: int) -> Cameras:
    """Returns two cameras for square images of `image_size` pixels. Neither observes the back of the demo mesh."""
    centers = CAMERA_DIRECTIONS * TRELLIS_CAMERA_DISTANCE / np.linalg.norm(CAMERA_DIRECTIONS, axis=1, keepdims=True)
    return look_at(centers, np.zeros((1, 3)), image_size)


def make_demo_mesh() -> TexturedMesh:
    """Returns the toy axolotl, normalized to the model frame."""
    unit_sphere = np.asarray(trimesh.creation.icosphere(3).triangles)
    components = []
    for x_sign, ellipsoids in ((1, CENTRAL_ELLIPSOIDS + MIRRORED_ELLIPSOIDS), (-1, MIRRORED_ELLIPSOIDS)):
        for center, radii, euler_degrees, color in ellipsoids:
            rotation = Rotation.from_euler("xyz", euler_degrees, degrees=True).as_matrix()
            triangles = (unit_sphere * radii) @ rotation.T + center
            # A reflection also reverses the winding order, so that normals still point outward.
            components.append(TexturedMesh.from_triangles(triangles[:, ::x_sign] * [x_sign, 1, 1], color))
    mesh, _ = TexturedMesh.concatenate(components).normalize_to_model_frame()
    return mesh
