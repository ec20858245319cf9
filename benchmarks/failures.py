"""Renders the model card's figure of typical failure cases, on procedural shapes.

python -m benchmarks.failures docs/images/failures.png
"""

import sys
from dataclasses import replace

import numpy as np
import trimesh
from jaxtyping import UInt8
from PIL import Image

import axolotl_jax as ax
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.rendering import render_mesh
from axolotl_jax.visualization.figures import render_comparison_figure

IMAGE_SIZE = 256
PANEL_SIZE = 200
TITLE_HEIGHT = 25
PALETTE_SIZE = 128
# An elevated viewpoint shows more of the failure than the input view does.
FIGURE_CAMERA_CENTER = (2.2, 2.4, 2.4)

type Position = tuple[float, float, float]


def make_failure_cases() -> list[tuple[list[trimesh.Trimesh], Position]]:
    """Returns `(components, camera_center)` for a bowl, a tree with thin branches, and a box seen face-on."""
    bowl_profile = np.array(
        [[0, 0], [0.5, 0], [0.9, 0.4], [1, 0.9], [0.95, 0.9], [0.85, 0.43], [0.48, 0.06], [0, 0.06]]
    )
    bowl = trimesh.creation.revolve(bowl_profile)
    bowl.apply_transform(trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0]))

    branch_ends = np.random.default_rng(0).normal(size=(9, 3)) * [0.5, 0.2, 0.5] + [0, 0.7, 0]
    branches = [trimesh.creation.cylinder(0.025, segment=[[0, end[1] - 1, 0], end]) for end in branch_ends]
    trunk = trimesh.creation.cylinder(0.06, segment=np.array([[0, -1, 0], [0, 0.2, 0]]))

    box = trimesh.creation.box([1.6, 1.6, 2])
    return [([bowl], (0, 0.1, 4)), ([trunk, *branches], (1, 1, 3.7)), ([box], (0, 0, 4))]


def render_failure_case(
    model: ax.Model, components: list[trimesh.Trimesh], camera_center: Position
) -> UInt8[np.ndarray, "height width 3"]:
    """Completes `components` from one occluded view at `camera_center`, and returns the comparison figure."""
    triangles = np.concatenate([component.triangles for component in components])
    mesh, _ = TexturedMesh.from_triangles(triangles).normalize_to_model_frame()
    origin = np.zeros((1, 3))
    cameras = look_at(np.array([camera_center], float), origin, IMAGE_SIZE)
    occlusion_mask = np.zeros((1, IMAGE_SIZE, IMAGE_SIZE), bool)
    occlusion_mask[:, 70:120, 140:200] = True
    observation = Observation.from_renders(render_mesh(mesh, cameras, IMAGE_SIZE), cameras, occlusion_mask)
    result = model.complete(ax.Capture.from_observation(observation, Frame()))
    # The figure is rendered from the observation's first camera.
    figure_observation = replace(observation, cameras=look_at(np.array([FIGURE_CAMERA_CENTER]), origin, IMAGE_SIZE))
    return np.asarray(render_comparison_figure(figure_observation, result.mesh.triangles, mesh, PANEL_SIZE))


def main(output_path: str) -> None:
    """Writes the figures of all failure cases to `output_path`, with column titles on the first only."""
    model = ax.load()
    first_figure, *other_figures = (
        render_failure_case(model, components, camera_center) for components, camera_center in make_failure_cases()
    )
    image = np.vstack([first_figure, *(figure[TITLE_HEIGHT:] for figure in other_figures)])
    Image.fromarray(image).quantize(PALETTE_SIZE).save(output_path, optimize=True)


if __name__ == "__main__":
    main(sys.argv[1])
