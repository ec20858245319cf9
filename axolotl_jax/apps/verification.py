"""End-to-end checks of a model's weights: autoencoder reconstruction, and generation from one view."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from axolotl_jax.apps.demo_mesh import make_demo_mesh, make_front_cameras
from axolotl_jax.completion.model import Model
from axolotl_jax.errors import NoSurfaceError
from axolotl_jax.eval import score
from axolotl_jax.filesystem import write_directory_atomically
from axolotl_jax.io.mesh_writer import write_mesh
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.observation import Observation
from axolotl_jax.rendering import render_mesh

OUTPUT_TYPE = "verification"
IMAGE_SIZE = 512
SURFACE_SAMPLE_COUNT = 100_000
GROUND_TRUTH_RESOLUTION = 192
# Both are well above the F-score of a featureless shape. They were not calibrated against the released weights.
MIN_RECONSTRUCTION_F_SCORE = 0.9
MIN_GENERATION_F_SCORE = 0.6


class CheckResult(NamedTuple):
    """The outcome of one check. The field names are keys of `axolotl verify --json`."""

    f_score: float
    needed: float  # The minimum F-score that passes.

    @property
    def passed(self) -> bool:
        """Whether `f_score` reaches the threshold."""
        return self.f_score >= self.needed


def verify_model(model: Model, output_directory: Path) -> dict[str, CheckResult]:
    """Runs the checks on the demo mesh, and writes each output mesh and the ground truth to `output_directory`.

    Returns:
        The result of `round_trip` (reconstruction) and, if `model` has a flow model, of `generation`.
    """
    demo_mesh = make_demo_mesh()
    cameras = make_front_cameras(IMAGE_SIZE)[:1]
    # Remesh to remove the interior faces of overlapping components, which would penalize even a perfect result.
    outer_triangles = compute_sdf_grid(demo_mesh.triangles, GROUND_TRUTH_RESOLUTION).extract_triangles()
    true_mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(outer_triangles))
    renders = render_mesh(demo_mesh, cameras, IMAGE_SIZE)
    observation = Observation.from_renders(renders, cameras, np.zeros(renders.depths.shape, bool))

    checks = {"round_trip": (lambda: model.decode(model.encode(true_mesh)), MIN_RECONSTRUCTION_F_SCORE)}
    if "dit" in model.params:
        checks["generation"] = (lambda: model.complete(observation).mesh, MIN_GENERATION_F_SCORE)
    results = {}
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:
        write_mesh(temporary_directory / "truth.glb", true_mesh)
        for name, (predict_mesh, min_f_score) in checks.items():
            try:
                predicted_mesh = predict_mesh()
            except NoSurfaceError:
                results[name] = CheckResult(0.0, min_f_score)
            else:
                write_mesh(temporary_directory / f"{name}.glb", predicted_mesh)
                f_score = score(predicted_mesh, true_mesh, samples=SURFACE_SAMPLE_COUNT)["f_score"]
                results[name] = CheckResult(f_score, min_f_score)
    return results
