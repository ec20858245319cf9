"""The sweep that selected the `fast` preset: cheaper samplers, compared with 50 Euler steps at a guidance scale of 5.

python -m benchmarks.presets validation-meshes/ [MODEL]

Each object has one view and three occluders. Symmetry and correction are off, to isolate the effect of the sampler.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

import axolotl_jax as ax
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.mesh.sampling import sample_surface_points
from benchmarks.parts import SAMPLE_COUNT, BenchmarkCase, render_single_view_cases
from benchmarks.timing import print_table_header, print_table_row

# One DiT evaluation of the paper's model with one view, for each branch of classifier-free guidance.
CONDITIONAL_TERAFLOPS = 18.7
UNCONDITIONAL_TERAFLOPS = 15.5
COMMON_OVERRIDES = {"guidance": 5.0, "symmetry": False, "correction": False, "resolution": 48}


class SamplerSettings(NamedTuple):
    """The fields of `SamplingConfig` that this sweep varies."""

    solver: str
    steps: int
    guidance_interval: tuple[float, float]


# The first is the reference.
CANDIDATES = [
    SamplerSettings("euler", 50, (0, 1)),
    SamplerSettings("euler", 17, (0, 1)),
    SamplerSettings("multistep", 17, (0, 1)),
    SamplerSettings("euler", 21, (0, 0.55)),
    SamplerSettings("multistep", 9, (0, 1)),
]


def estimate_teraflops(settings: SamplerSettings) -> float:
    """Returns the TFLOPs that the paper's model needs to sample one shape with `settings`."""
    timesteps = np.arange(settings.steps - 1) / (settings.steps - 1)
    start_time, end_time = settings.guidance_interval
    is_guided = (timesteps >= start_time) & (timesteps < end_time)
    return float((CONDITIONAL_TERAFLOPS + UNCONDITIONAL_TERAFLOPS * is_guided).sum())


def sample_completions(model: ax.Model, cases: list[BenchmarkCase]) -> list[Float[np.ndarray, "points 3"]]:
    """Returns points sampled on the completion of each of the `cases`, with the case index as the seed."""
    point_clouds = []
    for seed, (observation, _) in enumerate(cases):
        triangles = np.asarray(model.complete(observation, seed, colour=False).mesh.triangles)
        point_clouds.append(sample_surface_points(np.random.default_rng(0), triangles, SAMPLE_COUNT))
    return point_clouds


def compute_metric(
    metric_name: str,
    predicted_clouds: list[Float[np.ndarray, "points 3"]],
    target_clouds: list[Float[np.ndarray, "points 3"]],
) -> Float[np.ndarray, " cases"]:
    """Returns the metric `metric_name` of each of the `predicted_clouds` against its target, without ICP."""
    pairs = zip(predicted_clouds, target_clouds, strict=True)
    return np.array([score_points(predicted, target, icp=False)[metric_name] for predicted, target in pairs])


def main(mesh_directory: str, model_name: str = "nano") -> None:
    """Prints a table row for each of the `CANDIDATES`, scored on the GLB files in `mesh_directory`."""
    cases = render_single_view_cases(Path(mesh_directory))
    true_clouds = [true_points for _, true_points in cases]
    print_table_header(
        "Solver", "Steps", "Guided", "Fewer FLOPs", "F-score", "Change", "Chamfer to the reference's shape"
    )
    for index, settings in enumerate(CANDIDATES):
        model = ax.load(model_name).with_sampling(**COMMON_OVERRIDES, **settings._asdict())
        predicted_clouds = sample_completions(model, cases)
        f_scores = compute_metric("f_score", predicted_clouds, true_clouds)
        if index == 0:
            reference_clouds = predicted_clouds
            reference_f_scores = f_scores
        differences = f_scores - reference_f_scores
        standard_error = differences.std(ddof=1) / len(differences) ** 0.5
        print_table_row(
            settings.solver,
            settings.steps,
            "{} to {}".format(*settings.guidance_interval),
            f"{estimate_teraflops(CANDIDATES[0]) / estimate_teraflops(settings):.1f}×",
            f"{f_scores.mean():.3f}",
            f"{differences.mean():+.3f} ± {standard_error:.3f}",
            f"{compute_metric('chamfer', predicted_clouds, reference_clouds).mean():.4f}",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
