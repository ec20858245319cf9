"""Times each command and public function: cold, then warm on another input, then on an input ten times as large.

    python -m benchmarks.commands meshes/ [NAME...]

The directory must contain at least 27 GLB files. The warm runs also count the XLA programs that they compile.
"""

import os
import shlex
import shutil
import sys
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import jax
import numpy as np
import trimesh

import axolotl_jax as ax
from axolotl_jax.eval import score
from axolotl_jax.io.mesh_reader import read_mesh
from benchmarks.processes import run_axolotl
from benchmarks.timing import format_duration, measure_seconds, print_table_header, print_table_row


class InputSize(NamedTuple):
    """The size of one set of inputs. `item_count` is the number of objects, and also of training steps."""

    min_face_count: int
    image_size: int
    item_count: int


# By directory name: the inputs of the cold, the warm and the large run.
INPUT_SIZES = {
    "first": InputSize(min_face_count=10_000, image_size=512, item_count=2),
    "other": InputSize(min_face_count=10_000, image_size=512, item_count=2),
    "large": InputSize(min_face_count=100_000, image_size=1620, item_count=20),
}
EDIT_BOX = [[0.3, -1, -1], [1, 1, 1]]
COMMAND_TEMPLATES = (
    "--help",
    "demo -o {directory}/demo",
    "observe {directory}/mesh.glb -o {directory}/capture --size {image_size}",
    "inspect {directory}/capture -o {directory}/figure.png",
    "complete {directory}/capture -o {directory}/completion.glb",
    "score {directory}/completion.glb {directory}/mesh.glb",
    "render {directory}/mesh.glb -o {directory}/view.png --size {image_size}",
    "edit {directory}/mesh.glb --box 0.3 -1 -1 1 1 1 -o {directory}/edited.glb",
    "physics {directory}/mesh.glb -o {directory}/body",
    "widen {directory}/meshes -o {directory}/widened --config nano --count {item_count}",
    "prepare {directory}/meshes -o {directory}/dataset --config nano",
    "encode {directory}/dataset --model nano",
    "filter {directory}/dataset --drop poor_round_trip",
    "preview {directory}/dataset --config nano -o {directory}/preview.png",
    "plan --config paper --devices a100-80:8",
    (
        "train --config nano --config.dataset={directory}/dataset --config.steps={item_count} "
        "--config.validate_every=0 --workdir {directory}/run"
    ),
    "export {directory}/run -o {directory}/model",
    "export-inputs {directory}/meshes -o {directory}/inputs",
    "evaluate {directory}/meshes -o {directory}/results",
    "compare {directory}/results {directory}/copy",
)
# These commands read no input, so they have no large run.
FIXED_SIZE_COMMANDS = {"--help", "demo", "plan"}


def write_inputs(mesh_paths: list[Path]) -> None:
    """Writes meshes/ and mesh.glb into each directory of `INPUT_SIZES`, consuming `mesh_paths` from its end."""
    for directory, input_size in INPUT_SIZES.items():
        mesh_directory = Path(directory, "meshes")
        mesh_directory.mkdir(parents=True)
        for _ in range(input_size.item_count):
            shutil.copy(mesh_paths.pop(), mesh_directory)
        normalized_mesh, _ = read_mesh(mesh_paths.pop()).normalize_to_model_frame()
        mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(normalized_mesh.triangles))
        while len(mesh.faces) < input_size.min_face_count:
            mesh = mesh.subdivide()
        mesh.export(f"{directory}/mesh.glb")


def time_command(command_template: str) -> None:
    """Prints the table row of one of the `COMMAND_TEMPLATES`, starting from an empty compilation cache."""
    command_name = command_template.split()[0]
    cache_directory = Path(f"cache {command_name}").resolve()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
    time_cells = []
    peak_memories_gb = []
    cached_program_counts = []
    for directory, input_size in INPUT_SIZES.items():
        if directory == "large" and command_name in FIXED_SIZE_COMMANDS:
            time_cells.append("")
            continue
        if command_name == "compare":
            shutil.copytree(f"{directory}/results", f"{directory}/copy")
        argv = shlex.split(command_template.format(directory=directory, **input_size._asdict()))
        seconds, peak_memory_gb = run_axolotl(*argv)
        time_cells.append(f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s")
        peak_memories_gb.append(peak_memory_gb)
        cached_program_counts.append(len(list(cache_directory.glob("*-cache"))))
    warm_compilation_count = cached_program_counts[1] - cached_program_counts[0]
    print_table_row(f"`{command_name}`", *time_cells, warm_compilation_count, f"{max(peak_memories_gb):.1f} GB")


def time_functions() -> None:
    """Prints a table row for each public function. Requires the outputs of `observe` and `complete`."""
    jax_events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: jax_events.append(event))
    model = ax.load()
    meshes = {directory: trimesh.load_mesh(f"{directory}/mesh.glb") for directory in INPUT_SIZES}

    def complete_points(directory: str) -> ax.Result:
        return model.complete(ax.Capture(points=np.asarray(meshes[directory].vertices)))

    functions: dict[str, Callable[[str], Any]] = {
        "ax.load": lambda _: ax.load(),
        "ax.read": lambda directory: [view.load() for view in ax.read(f"{directory}/capture").views],
        "model.complete": lambda directory: model.complete(ax.read(f"{directory}/capture")).fit,
        "model.complete, of points": complete_points,
        "model.encode, decode": lambda directory: model.decode(model.encode(meshes[directory])),
        "ax.edit": lambda directory: ax.edit(model, meshes[directory], EDIT_BOX),
        "score": lambda directory: score(f"{directory}/completion.glb", meshes[directory]),
        "ax.write_mesh": lambda directory: ax.write_mesh(f"{directory}/written.glb", meshes[directory]),
    }
    for label, function in functions.items():
        time_cells = []
        compilation_counts = []
        for directory in INPUT_SIZES:
            time_cells.append(format_duration(measure_seconds(partial(function, directory))))
            compilation_counts.append(sum("backend_compile" in event for event in jax_events))
        print_table_row(f"`{label}`", *time_cells, compilation_counts[1] - compilation_counts[0], "")


def main(mesh_directory: str, *selected_names: str) -> None:
    """Times the commands in `selected_names`, or all if there are none. `functions` selects the Python API."""
    mesh_paths = sorted(Path(mesh_directory).resolve().rglob("*.glb"))
    jax.config.update("jax_enable_compilation_cache", False)
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        write_inputs([mesh_paths[index] for index in np.random.default_rng(0).permutation(len(mesh_paths))])
        print_table_header("Command", "Cold", "Warm", "Ten times the input", "Compiled when warm", "Peak memory")
        for command_template in COMMAND_TEMPLATES:
            if not selected_names or command_template.split()[0] in selected_names:
                time_command(command_template)
        if not selected_names or "functions" in selected_names:
            time_functions()


if __name__ == "__main__":
    main(*sys.argv[1:])
