"""Completes the demo mesh from two occluded views, and scores the result."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from axolotl_jax.apps.demo_mesh import make_demo_mesh, make_front_cameras
from axolotl_jax.completion.model import Model
from axolotl_jax.eval.metrics import sample_outer_surface
from axolotl_jax.filesystem import write_directory_atomically
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.occluders import sample_occluders
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.mesh_writer import write_mesh
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.rendering import render_mesh
from axolotl_jax.visualization.figures import render_comparison_figure

OUTPUT_TYPE = "demo"
MESH_FILE_NAME = "completion.glb"
FIGURE_FILE_NAME = "completion.png"
IMAGE_SIZE = 384
OCCLUDER_COUNT = 3
SURFACE_SAMPLE_COUNT = 100_000


def run_demo(model: Model, output_directory: Path, seed: int) -> dict[str, float]:
    """Writes the completed mesh and a comparison figure to `output_directory`.

    Returns:
        The metrics of the completion against the ground truth, without ICP, and `observed_points_f_score`, the
        F-score of the observed points without completion.
    """
    rng = np.random.default_rng(seed)
    true_mesh = make_demo_mesh()
    true_points = sample_outer_surface(rng, true_mesh.triangles, SURFACE_SAMPLE_COUNT)
    observation = _render_occluded_observation(rng, true_mesh, true_points)
    assert observation.points is not None

    predicted_mesh = model.complete(observation, seed).mesh
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        write_mesh(temporary_directory / MESH_FILE_NAME, predicted_mesh)
        figure = render_comparison_figure(observation, predicted_mesh.triangles, true_mesh)
        figure.save(temporary_directory / FIGURE_FILE_NAME)
    predicted_points = sample_outer_surface(rng, predicted_mesh.triangles, SURFACE_SAMPLE_COUNT)
    metrics = score_points(predicted_points, true_points, icp=False)
    observed_metrics = score_points(rng.choice(observation.points, SURFACE_SAMPLE_COUNT), true_points, icp=False)
    return metrics | {"observed_points_f_score": observed_metrics["f_score"]}


def make_demo_capture() -> Capture:
    """Returns the occluded views that `run_demo` uses for seed 0, as a `Capture`."""
    rng = np.random.default_rng(0)
    mesh = make_demo_mesh()
    surface_points = sample_outer_surface(rng, mesh.triangles, SURFACE_SAMPLE_COUNT)
    return Capture.from_observation(_render_occluded_observation(rng, mesh, surface_points), Frame())


def _render_occluded_observation(
    rng: np.random.Generator, mesh: TexturedMesh, surface_points: Float[np.ndarray, "points 3"]
) -> Observation:
    """Returns two front views of `mesh`, masked by random occluders that are placed around `surface_points`."""
    cameras = make_front_cameras(IMAGE_SIZE)
    renders = render_mesh(mesh, cameras, IMAGE_SIZE)
    occluders = sample_occluders(rng, surface_points, OCCLUDER_COUNT)
    return Observation.from_renders(renders, cameras, occluders.compute_occlusion_mask(cameras, renders.depths))
