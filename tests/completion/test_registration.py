"""Registration of a mesh in a canonical frame to observed points."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.completion.registration import register_mesh_to_points
from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.geometry import Frame


@pytest.mark.parametrize("min_z", [pytest.param(-1, id="all_points"), pytest.param(0.3, id="one_end")])
def test_register_mesh_to_points_recovers_similarity_transform(rng, min_z):
    mesh = make_demo_mesh()
    observation = render_observation(rng, mesh, Scenario(views=2, occluders=0), 128)[0]
    points = observation.points[observation.points[:, 2] > min_z]
    frame = Frame.from_bounding_box(points)
    observation = observation.replace(points=points).transform_to_frame(frame)
    expected = mesh.triangles.reshape(-1, 3)
    canonical_vertices = Rotation.from_euler("y", 130, degrees=True).apply(expected) * 1.1
    faces = np.arange(len(expected)).reshape(-1, 3)

    registration = register_mesh_to_points(canonical_vertices, faces, observation)

    actual = frame.to_world(registration.to_world(canonical_vertices))
    assert np.linalg.norm(actual - expected, axis=1).mean() < 0.05
