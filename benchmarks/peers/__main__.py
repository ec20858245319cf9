"""Times each workload against a peer library, checks that their results agree, and prints a Markdown table.

    pip install '.[bench]' && pip install --no-deps hy3dgen==2.0.2
    python -m benchmarks.peers [WORK...] [--meshes MESH MESH...]

With no WORK, all workloads run. `accelerator` selects those that finish in ten minutes on a GPU at full size, and
requires the `cuda` extra. The k-d tree peers and fpsample run on the CPU even then.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

# The module and function of each workload. Each runs in its own process, to isolate its memory and thread pools.
WORKLOADS = {
    "neighbours": ("points", "benchmark_neighbors"),
    "chamfer": ("points", "benchmark_chamfer_gradient"),
    "scoring": ("points", "benchmark_scoring"),
    "farthest": ("points", "benchmark_farthest_points"),
    "visibility": ("surfaces", "benchmark_visibility"),
    "distances": ("surfaces", "benchmark_distance_field"),
    "rendering": ("surfaces", "benchmark_rendering"),
    "marching": ("surfaces", "benchmark_marching_cubes"),
    "generating": ("generating", "benchmark_generation"),
    "training": ("training", "benchmark_training"),
    "loading": ("loader", "benchmark_loading"),
}
ACCELERATOR_WORKLOADS = ("generating", "neighbours", "scoring", "farthest")
CHILD_ENVIRONMENT = {
    # JAX shares the GPU with PyTorch.
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TQDM_DISABLE": "1",
    # Without these thresholds, page faults take half of PyTorch's time on a CPU.
    "MALLOC_MMAP_THRESHOLD_": "2000000000",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
}
# The thresholds apply only to glibc's main arena, but XLA allocates a program's temporary buffer on another thread. The
# shortened models would spend up to 10% of their time faulting it in, so both implementations get huge pages.
MODEL_WORKLOADS = ("generating", "training")
MODEL_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def run_workload(workload_name: str, mesh_paths: list[Path]) -> None:
    """Runs the benchmark `workload_name` in this process, on `mesh_paths` or else on the demo mesh and a torus."""
    module_name, function_name = WORKLOADS[workload_name]
    if module_name == "surfaces":
        # As in the worker processes that prepare and load data. JAX reads this on import.
        os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "false"
    import trimesh

    from axolotl_jax.apps.demo_mesh import make_demo_mesh
    from axolotl_jax.io.mesh_reader import read_mesh
    from axolotl_jax.mesh.textured_mesh import TexturedMesh

    meshes = [read_mesh(path) for path in mesh_paths]
    if not meshes:
        torus = trimesh.creation.torus(1, 0.3, 512, 256)
        meshes = [make_demo_mesh(), TexturedMesh.from_triangles(torus.triangles)]
    module = importlib.import_module(f"benchmarks.peers.{module_name}")
    run_benchmark = getattr(module, function_name)
    run_benchmark([mesh.normalize_to_model_frame()[0] for mesh in meshes])


def main() -> int:
    """Runs each selected workload in a subprocess, and returns the number that failed."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORK", help=", ".join([*WORKLOADS, "accelerator"]))
    parser.add_argument(
        "--meshes", nargs="+", type=Path, default=[], help="two or more (default: the demo mesh and a torus)"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    workload_names = arguments.workloads or list(WORKLOADS)
    if workload_names == ["accelerator"]:
        workload_names = list(ACCELERATOR_WORKLOADS)
    for workload_name in workload_names:
        if workload_name not in WORKLOADS:
            parser.error(f"unknown workload {workload_name!r}, expected one of {', '.join(WORKLOADS)}")
    if len(arguments.meshes) == 1:
        parser.error("--meshes requires at least 2 meshes, got 1")
    if arguments.child:
        run_workload(workload_names[0], arguments.meshes)
        return 0

    from benchmarks.timing import print_table_header

    print_table_header("Workload", "Peer", "axolotl-jax", "Peer time", "Speedup (range)", "Target", "Compilation")
    mesh_arguments = ["--meshes", *arguments.meshes] if arguments.meshes else []
    failure_count = 0
    for workload_name in workload_names:
        command = [sys.executable, "-m", __package__, workload_name, "--child", *mesh_arguments]
        environment = os.environ | CHILD_ENVIRONMENT | (MODEL_ENVIRONMENT if workload_name in MODEL_WORKLOADS else {})
        if subprocess.run(command, env=environment).returncode:
            failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
