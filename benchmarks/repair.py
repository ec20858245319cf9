"""Cuts four holes in each textured GLB scan, repairs it with `keep_input`, and compares the file with the intact scan.

python -m benchmarks.repair SCAN_DIRECTORY [OUTPUT_DIRECTORY]

The output directory receives the holed and the repaired meshes, and a figure of each pair.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import trimesh
from jaxtyping import Bool

import axolotl_jax as ax
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.mesh.holes import cap_holes
from axolotl_jax.mesh.sdf import compute_sdf_grid
from axolotl_jax.visualization.figures import render_figure

HOLE_COUNT = 4
HOLE_AREA_FRACTION = 0.025
MAX_VOLUME_ERROR = 0.05
SDF_RESOLUTION = 96
UV_DECIMAL_COUNT = 5


class RepairMetrics(NamedTuple):
    """The comparison of one repaired file with its input. Volumes are relative to the intact scan's."""

    unchanged_fraction: float  # Of the input's faces, with their positions and UVs.
    has_same_texture: bool
    is_closed: bool  # After merging coincident vertices, every edge has an even number of faces.
    is_manifold: bool  # Every edge has exactly two.
    is_input_manifold: bool  # The same of the intact scan.
    volume: float
    hole_count: int
    generated_hole_count: int
    uncapped_sdf_volume: float  # Of the holed scan's SDF grid, relative to the intact scan's grid.
    capped_sdf_volume: float  # The same after `cap_holes`, which is what `prepare` and `Model.encode` use.


def select_kept_faces(rng: np.random.Generator, mesh: trimesh.Trimesh) -> Bool[np.ndarray, " faces"]:
    """Returns False for the faces in `HOLE_COUNT` balls. A ball passes through thin walls and severs thin parts."""
    keep_mask = np.ones(len(mesh.faces), bool)
    for _ in range(HOLE_COUNT):
        areas = mesh.area_faces * keep_mask
        center = rng.choice(mesh.triangles_center, p=areas / areas.sum())
        order = np.argsort(np.linalg.norm(mesh.triangles_center - center, axis=1))
        keep_mask[order[np.cumsum(areas[order]) < HOLE_AREA_FRACTION * mesh.area]] = False
    return keep_mask


def load_textured_primitive(path: Path) -> Any:
    """Returns the first primitive with UVs of the GLB file at `path`, as trimesh alone reads it."""
    geometries = trimesh.load_scene(path, process=False).geometry.values()
    return next(geometry for geometry in geometries if getattr(geometry.visual, "uv", None) is not None)


def get_face_keys(mesh: Any) -> set[bytes]:
    """Returns the exact positions and the rounded UVs of each face of `mesh`."""
    return {face.tobytes() for face in np.dstack([mesh.triangles, mesh.visual.uv.round(UV_DECIMAL_COUNT)[mesh.faces]])}


def weld_file(path: Path) -> trimesh.Trimesh:
    """Returns all faces of the file at `path`, with coincident vertices merged."""
    return trimesh.Trimesh(**trimesh.triangles.to_kwargs(read_mesh(path).triangles))


def evaluate_repair(model: ax.Model, scan_path: Path, seed: int, output_directory: Path) -> RepairMetrics:
    """Cuts and repairs the scan at `scan_path`, and writes both meshes and a figure to `output_directory`."""
    holed_path = output_directory / f"{scan_path.stem}.holed.glb"
    repaired_path = output_directory / f"{scan_path.stem}.repaired.glb"
    holed = load_textured_primitive(scan_path)
    holed.update_faces(select_kept_faces(np.random.default_rng(seed), holed))
    ax.write_mesh(holed_path, holed)
    result = model.complete(ax.read(holed_path), keep_input=True)
    assert result.repair is not None
    ax.write_mesh(repaired_path, result.mesh)

    repaired_primitive = load_textured_primitive(repaired_path)
    input_keys = get_face_keys(holed)
    textures = [np.asarray(mesh.visual.material.baseColorTexture) for mesh in (holed, repaired_primitive)]
    intact = weld_file(scan_path)
    repaired = weld_file(repaired_path)
    intact_mesh, frame = read_mesh(scan_path).normalize_to_model_frame()
    holed_mesh, repaired_mesh = (read_mesh(path).transform_to_frame(frame) for path in (holed_path, repaired_path))
    sdf_volumes = [
        (compute_sdf_grid(triangles, SDF_RESOLUTION).sdf > 0).sum()
        for triangles in (intact_mesh.triangles, holed_mesh.triangles, cap_holes(holed_mesh.triangles))
    ]
    marked_colors = np.where((repaired_mesh.texture_indices < 0)[:, None, None], [0.9, 0.3, 0.2], np.full((3, 3), 0.7))
    marked_mesh = replace(repaired_mesh, colors=marked_colors, texture_indices=np.full(len(marked_colors), -1))
    columns = {"Input": holed_mesh, "Repaired": repaired_mesh, "New faces": marked_mesh, "Intact scan": intact_mesh}
    render_figure(columns, intact_mesh.triangles).save(output_directory / f"{scan_path.stem}.png")
    return RepairMetrics(
        unchanged_fraction=len(input_keys & get_face_keys(repaired_primitive)) / len(input_keys),
        has_same_texture=np.array_equal(*textures),
        is_closed=not (np.bincount(repaired.edges_unique_inverse) % 2).any(),
        is_manifold=repaired.is_watertight,
        is_input_manifold=intact.is_watertight,
        volume=repaired.volume / intact.volume,
        hole_count=result.repair.holes,
        generated_hole_count=result.repair.generated_holes,
        uncapped_sdf_volume=sdf_volumes[1] / sdf_volumes[0],
        capped_sdf_volume=sdf_volumes[2] / sdf_volumes[0],
    )


def main(scan_directory: Path, output_directory: Path | None = None) -> None:
    """Prints the metrics of each GLB file in `scan_directory`, and then their sum, median and range."""
    model = ax.load()
    rows = []
    print("Columns:", ", ".join(RepairMetrics._fields))
    with TemporaryDirectory() as temporary_directory:
        for seed, scan_path in enumerate(sorted(scan_directory.rglob("*.glb"))):
            rows.append(evaluate_repair(model, scan_path, seed, output_directory or Path(temporary_directory)))
            print(f"{scan_path.stem[:28]:28}", *(f"{value:8.4f}" for value in rows[-1]), flush=True)
    for name, reduce in {"sum": np.sum, "median": np.median, "minimum": np.min, "maximum": np.max}.items():
        print(f"{name:28}", *(f"{value:8.4f}" for value in reduce(rows, 0)))  # type: ignore[operator]
    accurate_count = sum(abs(row.volume - 1) <= MAX_VOLUME_ERROR for row in rows)
    print(f"Volume within {MAX_VOLUME_ERROR:.0%}: {accurate_count} of {len(rows)}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
