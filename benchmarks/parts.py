"""Ablation of the inputs and stages of completion: the mean F-score from one occluded view, with one change each.

python -m benchmarks.parts meshes/
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

import axolotl_jax as ax
from axolotl_jax.eval.metrics import sample_outer_surface
from axolotl_jax.eval.protocol import Scenario, render_observation
from axolotl_jax.geometry import Frame
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.observation import FREE, UNKNOWN, Observation
from axolotl_jax.scene import Scene

IMAGE_SIZE = 256
SAMPLE_COUNT = 30_000
UNIFORM_IMAGE_INTENSITY = 180
THREAD_COUNT = 2

type Triangles = Float[np.ndarray, "faces 3 3"]
type CompleteFn = Callable[[Observation], Triangles]
# An observation, and points sampled on the ground truth.
type BenchmarkCase = tuple[Observation, Float[np.ndarray, "points 3"]]


def make_ablations(model: ax.Model) -> dict[str, CompleteFn]:
    """Returns the variants of completion with `model`, by name. The first has the default settings."""

    def override_sampling(**overrides: Any) -> CompleteFn:
        overridden_model = model.with_sampling(**overrides)
        return lambda observation: overridden_model.complete(observation).mesh.triangles

    def complete_without_colors(observation: Observation) -> Triangles:
        images = np.full_like(observation.images, UNIFORM_IMAGE_INTENSITY)
        return model.complete(replace(observation, images=images)).mesh.triangles

    conditioner_config = replace(model.config.conditioner, optional_cameras=True)
    unposed_model = ax.Model(replace(model.config, conditioner=conditioner_config), model.params)

    def complete_without_cameras(observation: Observation) -> Triangles:
        return unposed_model.complete(replace(observation, cameras=None, depths=None)).mesh.triangles

    def complete_without_views(observation: Observation) -> Triangles:
        return model.complete(Observation(points=observation.points)).mesh.triangles

    def complete_without_occlusion_mask(observation: Observation) -> Triangles:
        assert observation.labels is not None
        labels = np.where(observation.labels == UNKNOWN, FREE, observation.labels)
        return model.complete(replace(observation, labels=labels)).mesh.triangles

    def complete_in_estimated_frame(observation: Observation) -> Triangles:
        return model.complete(ax.Capture.from_observation(observation, Frame())).mesh.triangles

    def complete_in_bounding_box_frame(observation: Observation) -> Triangles:
        scene = Scene.from_capture(ax.Capture.from_observation(observation, Frame()), 1, "+y")
        frame = scene.estimate_initial_frame(fill_fraction=1)
        return frame.to_world(model.complete(scene.make_observation(frame, IMAGE_SIZE)).mesh.triangles)

    return {
        "defaults": override_sampling(),
        "no colors": complete_without_colors,
        "no cameras": complete_without_cameras,
        "no views": complete_without_views,
        "no occlusion mask": complete_without_occlusion_mask,
        "no symmetry": override_sampling(symmetry=False),
        "one sample": override_sampling(ensemble_size=1),
        "no smoothing": override_sampling(smoothing=0),
        "no correction": override_sampling(correction=False, resolution=64),
        "refinement, no correction": override_sampling(correction=False, resolution=64, refinement_steps=20),
        "with steering": override_sampling(steering_steps=10),
        "best of three seeds": override_sampling(seeds=3),
        "estimated frame": complete_in_estimated_frame,
        "bounding box of the points": complete_in_bounding_box_frame,
    }


def render_single_view_cases(mesh_directory: Path) -> list[BenchmarkCase]:
    """Returns a case with one view and three occluders for each GLB file in `mesh_directory`."""
    cases = []
    for seed, mesh_path in enumerate(sorted(mesh_directory.rglob("*.glb"))):
        rng = np.random.default_rng(seed)
        mesh, _ = read_mesh(mesh_path).normalize_to_model_frame()
        observation, _ = render_observation(rng, mesh, Scenario(views=1), IMAGE_SIZE)
        cases.append((observation, sample_outer_surface(rng, mesh.triangles, SAMPLE_COUNT)))
    return cases


def compute_f_score(complete_fn: CompleteFn, case: BenchmarkCase) -> float:
    """Returns the F-score of `complete_fn` on `case`, without ICP."""
    observation, true_points = case
    triangles = np.asarray(complete_fn(observation))
    predicted_points = sample_surface_points(np.random.default_rng(0), triangles, SAMPLE_COUNT)
    return score_points(predicted_points, true_points, icp=False)["f_score"]


def main(mesh_directory: Path) -> None:
    """Prints the mean F-score of each ablation, and its paired difference from the defaults with the standard error."""
    cases = render_single_view_cases(mesh_directory)
    default_f_scores = None
    for name, complete_fn in make_ablations(ax.load()).items():
        score_case = partial(compute_f_score, complete_fn)
        # The first case runs alone, so that the threads do not both compile.
        first_f_score = score_case(cases[0])
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            f_scores = np.array([first_f_score, *executor.map(score_case, cases[1:])])
        if default_f_scores is None:
            default_f_scores = f_scores
        differences = f_scores - default_f_scores
        standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
        print(f"{name:28} {f_scores.mean():.3f} {differences.mean():+.3f} ± {standard_error:.3f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
