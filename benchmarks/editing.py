"""Removes one extremity of each mesh, edits its bounding box, and measures regeneration and preservation.

python -m benchmarks.editing meshes/ [FIGURE_DIRECTORY]
"""

import sys
import time
from pathlib import Path

import numpy as np
import trimesh
from jaxtyping import Bool, Float

import axolotl_jax as ax
from axolotl_jax.eval.metrics import sample_outer_surface
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.io.mesh_reader import read_mesh, to_textured_mesh
from axolotl_jax.visualization.figures import render_result_figure

# Lengths are in the model frame, [-1, 1]³.
CUT_HALF_WIDTH = 0.4
EDIT_BOX_MARGIN = 0.03
MAX_EDGE_LENGTH = 0.06
MAX_SUBDIVISION_ITERATIONS = 20
SURFACE_SAMPLE_COUNT = 100_000
SCORED_POINT_COUNT = 5000


def is_in_cut(points: Float[np.ndarray, "*batch 3"], cut_center: Float[np.ndarray, "3"]) -> Bool[np.ndarray, " *batch"]:
    """Returns whether each of the `points` lies in the cube around `cut_center`."""
    return (abs(points - cut_center) < CUT_HALF_WIDTH).all(-1)


def compute_f_score_in_cut(
    rng: np.random.Generator,
    points: Float[np.ndarray, "n 3"],
    true_points: Float[np.ndarray, "m 3"],
    cut_center: Float[np.ndarray, "3"],
) -> float:
    """Returns the F-score of `points` against `true_points` in the cube around `cut_center`, or 0 if it is empty."""
    points_in_cut = points[is_in_cut(points, cut_center)]
    if not len(points_in_cut):
        return 0
    predicted_samples = rng.choice(points_in_cut, SCORED_POINT_COUNT)
    true_samples = rng.choice(true_points[is_in_cut(true_points, cut_center)], SCORED_POINT_COUNT)
    return score_points(predicted_samples, true_samples, icp=False)["f_score"]


def to_trimesh(triangles: Float[np.ndarray, "faces 3 3"]) -> trimesh.Trimesh:
    """Returns a mesh of `triangles` whose vertices are not merged."""
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles), process=False)


def evaluate_edit(model: ax.Model, mesh_path: Path, seed: int, figure_path: Path | None) -> list[float]:
    """Cuts and edits the mesh at `mesh_path`, and writes a figure to `figure_path` unless it is None.

    Returns:
        The preserved fraction of the surface, whether the result is watertight, the F-scores in the cut with and
        without the edit, and the seconds that the edit took.
    """
    rng = np.random.default_rng(seed)
    mesh, _ = read_mesh(mesh_path).normalize_to_model_frame()
    true_points = sample_outer_surface(rng, mesh.triangles, SURFACE_SAMPLE_COUNT)
    # The extreme point in a random direction.
    cut_center = true_points[np.argmax(true_points @ rng.normal(size=3))]
    subdivided_mesh = to_trimesh(mesh.triangles).subdivide_to_size(MAX_EDGE_LENGTH, MAX_SUBDIVISION_ITERATIONS)
    assert isinstance(subdivided_mesh, trimesh.Trimesh)
    triangles = np.asarray(subdivided_mesh.triangles)
    removed_mask = is_in_cut(triangles, cut_center).all(1)
    cut_mesh = to_trimesh(triangles[~removed_mask])
    removed_triangles = triangles[removed_mask]
    edit_box = [removed_triangles.min((0, 1)) - EDIT_BOX_MARGIN, removed_triangles.max((0, 1)) + EDIT_BOX_MARGIN]

    start_time = time.perf_counter()
    result = ax.edit(model, cut_mesh, edit_box)
    edit_seconds = time.perf_counter() - start_time

    edited_f_score = compute_f_score_in_cut(rng, result.mesh.sample(SURFACE_SAMPLE_COUNT), true_points, cut_center)
    unedited_f_score = compute_f_score_in_cut(rng, cut_mesh.sample(SURFACE_SAMPLE_COUNT), true_points, cut_center)
    # Test the mesh as another program would read it: in float32, with duplicate vertices merged.
    is_watertight = trimesh.Trimesh(result.mesh.vertices.astype(np.float32), result.mesh.faces).is_watertight
    if figure_path:
        mesh_after = to_textured_mesh(result.mesh).transform_to_frame(result.frame)
        mesh_before = to_textured_mesh(cut_mesh).transform_to_frame(result.frame)
        render_result_figure(result.observation, mesh_after, mesh_before).save(figure_path)
    return [result.drift.share_within, is_watertight, edited_f_score, unedited_f_score, edit_seconds]


def main(mesh_directory: Path, figure_directory: Path | None = None) -> None:
    """Prints the metrics of each GLB file in `mesh_directory`, and then their mean, median and minimum."""
    model = ax.load()
    rows = []
    for index, mesh_path in enumerate(sorted(mesh_directory.rglob("*.glb"))):
        figure_path = figure_directory / f"{index:02}.png" if figure_directory else None
        row = evaluate_edit(model, mesh_path, index, figure_path)
        rows.append(row)
        print(f"{mesh_path.name[:40]:40}", *(f"{value:7.4f}" for value in row), flush=True)
    print("Preserved fraction, watertight, F-score in the box, the same without the edit, and seconds:")
    statistics = {"mean": np.mean(rows, 0), "median": np.median(rows, 0), "minimum": np.min(rows, 0)}
    for name, values in statistics.items():
        print(f"{name:40}", *(f"{value:7.4f}" for value in values))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
