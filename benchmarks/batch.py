"""Times `axolotl complete` on twenty partial clouds: in one call, and in one call for each.

python -m benchmarks.batch meshes/ [CLOUD_COUNT]

An untimed batch first fills the persistent compilation cache, so that neither side compiles.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from axolotl_jax.io.mesh_reader import get_triangles
from axolotl_jax.mesh.sampling import sample_surface_points
from benchmarks.processes import run_axolotl

SAMPLE_COUNT = 30_000
# Each cloud keeps this fraction of the samples, on one side of a random plane.
KEPT_FRACTION = 0.7


def write_partial_clouds(mesh_paths: list[Path], directory: Path) -> list[Path]:
    """Writes a partial cloud of each mesh to `directory`, and returns their paths."""
    rng = np.random.default_rng(0)
    cloud_paths = []
    for mesh_path in mesh_paths:
        points = sample_surface_points(rng, get_triangles(mesh_path), SAMPLE_COUNT)
        heights = points @ rng.normal(size=3)
        cloud_paths.append(directory / f"{mesh_path.stem}.npy")
        np.save(cloud_paths[-1], points[heights < np.quantile(heights, KEPT_FRACTION)])
    return cloud_paths


def main(mesh_directory: Path, cloud_count: int = 20) -> None:
    """Prints both times, and that of repeating the finished batch, for the first meshes of `mesh_directory`."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        cloud_paths = write_partial_clouds(sorted(mesh_directory.glob("*.glb"))[:cloud_count], directory)
        run_axolotl("complete", *cloud_paths, "-o", directory / "warmup")
        batch_seconds, _ = run_axolotl("complete", *cloud_paths, "-o", directory / "batch")
        resume_seconds, _ = run_axolotl("complete", *cloud_paths, "-o", directory / "batch")
        separate_seconds = sum(run_axolotl("complete", path, "-o", path.with_suffix(".glb"))[0] for path in cloud_paths)
    print(f"{len(cloud_paths)} calls: {separate_seconds:.1f} s")
    print(f"One call: {batch_seconds:.1f} s ({batch_seconds / separate_seconds:.0%})")
    print(f"One call that reuses every mesh: {resume_seconds:.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
