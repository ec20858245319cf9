"""Complete a capture, RGB-D frame, point cloud, Gaussian splat, partial mesh or image.

The output mesh is watertight, in the coordinate frame and units of the input. Its fit metrics are written to
NAME.fit.json in the same directory.

With several inputs, the output is a directory with one mesh for each. Invalid inputs are skipped, and the same command
resumes an interrupted batch. With --instance all, every labeled object is completed, into one GLB file.

example:
  axolotl complete capture/ -o mesh.glb
  axolotl complete clouds/*.ply -o meshes/
  axolotl complete capture/ --mask labels/ --instance all -o scene.glb
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from axolotl_jax.cli.argument_types import ALL_INSTANCES
from axolotl_jax.cli.arguments import (
    add_completion_arguments,
    check_outputs_are_not_inputs,
    get_mesh_output_paths,
    load_model,
)
from axolotl_jax.cli.batch import describe_source, run_batch
from axolotl_jax.cli.capture_arguments import add_capture_arguments, get_read_options, read_capture
from axolotl_jax.cli.reports import CommandOutput, write_completion, write_scene_completion
from axolotl_jax.errors import InputError, attribute_errors_to

if TYPE_CHECKING:
    from axolotl_jax.completion.model import Model

OUTPUT_FORMATS = ("glb", "obj", "ply", "stl")


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl complete` to `parser`."""
    add_capture_arguments(parser, input_count="+")
    add_completion_arguments(parser)
    parser.add_argument(
        "--keep-input",
        action="store_true",
        help="keep the faces, UVs, materials and textures of a mesh input, and only fill its holes",
    )
    group = parser.add_argument_group("batches (the output is a directory)")
    group.add_argument("--format", choices=OUTPUT_FORMATS, help="file format of the meshes (default: glb)")
    group.add_argument(
        "--replace", action="store_true", help="complete every input again, and overwrite any mesh of its name"
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Completes the inputs, writes their meshes, and returns the fit report or, for a batch, a summary."""
    output_path = arguments.output
    has_mesh_suffix = output_path.suffix.lower()[1:] in OUTPUT_FORMATS
    is_directory = not has_mesh_suffix and (output_path.is_dir() or not output_path.suffix)
    if len(arguments.input) == 1 and not is_directory:
        if arguments.format:
            raise InputError(f"--format applies to an output directory; the suffix of {output_path} selects its format")
        arguments.input = arguments.input[0]
        return complete_input(arguments, partial(load_model, arguments))
    if has_mesh_suffix or output_path.is_file():
        raise InputError(f"must be a directory for {len(arguments.input)} input(s), not a file", path=output_path)
    if arguments.picture:
        raise InputError("--picture names one file, so it requires one input and an output mesh")
    if arguments.instance == ALL_INSTANCES and arguments.format not in (None, "glb"):
        raise InputError(f"must be glb for a scene of all instances, got {arguments.format}", parameter="format")
    model = load_model(arguments)
    return run_batch(arguments, model, partial(complete_input, get_model=lambda: model))


def complete_input(arguments: Namespace, get_model: Callable[[], Model]) -> CommandOutput:
    """Completes the one capture `arguments.input`, writes the mesh `arguments.output`, and returns its fit report.

    `get_model` is called after the input was validated, because a large model takes long to load.
    """
    if arguments.instance == ALL_INSTANCES:
        return _complete_all_instances(arguments, get_model)
    capture = read_capture(arguments, *get_mesh_output_paths(arguments))
    model = get_model()
    source = describe_source(arguments, model, capture.all_files)
    with attribute_errors_to(arguments.input):
        result = model.complete(
            capture, arguments.seed, arguments.up, arguments.front, arguments.faces, keep_input=arguments.keep_input
        )
    return write_completion(arguments, result, source=source)


def _complete_all_instances(arguments: Namespace, get_model: Callable[[], Model]) -> CommandOutput:
    """Completes every labeled object of `arguments.input` into one GLB file, and returns its fit report."""
    from axolotl_jax.apps.scenes import complete_scene
    from axolotl_jax.io.instances import read_instances
    from axolotl_jax.io.scene_file import check_scene_path

    if arguments.keep_input:
        raise InputError("requires a mesh input, and cannot be combined with --instance all", parameter="keep_input")
    check_scene_path(arguments.output)
    output_paths = get_mesh_output_paths(arguments)
    captures = read_instances(arguments.input, **get_read_options(arguments) | {"instance": None})
    input_files = next(iter(captures.values())).all_files
    check_outputs_are_not_inputs(output_paths, input_files)
    model = get_model()
    source = describe_source(arguments, model, input_files)
    with attribute_errors_to(arguments.input):
        scene = complete_scene(model, captures, arguments.seed, arguments.up, arguments.front, arguments.faces)
    return write_scene_completion(arguments, scene, source=source)
