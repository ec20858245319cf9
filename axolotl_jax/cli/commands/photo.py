"""Reconstruct one object of a photograph as a mesh, selected by a click, a box or a mask.

SAM 2 segments the object and a monocular depth model predicts its points; both require the `photo` extra. With
--capture or --depth, the mesh is in that coordinate frame. Otherwise it is +Y up at the origin, in meters.

example:
  axolotl photo kitchen.jpg --click 480 270 -o bottle.glb
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.argument_types import parse_positive_float
from axolotl_jax.cli.arguments import (
    add_completion_arguments,
    check_outputs_are_not_inputs,
    get_mesh_output_paths,
    load_model,
)
from axolotl_jax.cli.capture_arguments import (
    add_mask_and_depth_arguments,
    add_orientation_arguments,
    get_read_options,
)
from axolotl_jax.cli.reports import CommandOutput, write_completion
from axolotl_jax.errors import InputError, attribute_errors_to


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl photo` to `parser`."""
    parser.add_argument("image", type=Path, metavar="IMAGE", help="input photograph")

    group = parser.add_argument_group("segmentation prompts (in pixels, from the top left corner)")
    for flag, help_text in (
        ("--click", "pixel on the object; repeat it for an object with several parts"),
        ("--exclude", "pixel that is not on the object; may be repeated"),
    ):
        group.add_argument(flag, nargs=2, type=float, action="append", default=[], metavar=("X", "Y"), help=help_text)
    group.add_argument(
        "--box", nargs=4, type=float, metavar=("X0", "Y0", "X1", "Y1"), help="bounding box of the object"
    )
    group.add_argument(
        "--segmenter", metavar="MODEL", help="Transformers SAM 2 model (default: facebook/sam2.1-hiera-tiny)"
    )

    group = parser.add_argument_group("depth and camera")
    group.add_argument(
        "--capture",
        type=Path,
        metavar="PATH",
        help="capture directory, or .npz file of MapAnything, VGGT or Depth Anything 3, that contains this photograph",
    )
    group.add_argument(
        "--depth-model",
        metavar="MODEL",
        help="Transformers metric depth model, or `none` to use only the image (default: Intel/zoedepth-nyu-kitti)",
    )
    group.add_argument(
        "--fov",
        type=float,
        metavar="DEGREES",
        help="horizontal field of view (default: from EXIF, otherwise that of a typical phone camera)",
    )
    group.add_argument(
        "--size",
        type=parse_positive_float,
        metavar="LENGTH",
        help="largest extent of the object (default: estimated from the predicted depth)",
    )

    add_mask_and_depth_arguments(parser)
    add_orientation_arguments(parser)
    add_completion_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Builds a capture from the photograph, completes it, writes the mesh, and returns its fit report."""
    from axolotl_jax.apps.photo import move_result_to_origin, read_photo

    output_paths = get_mesh_output_paths(arguments)
    options = get_read_options(arguments)
    has_measured_depth = bool(arguments.capture or arguments.depth)
    if has_measured_depth and (arguments.depth_model or arguments.fov or arguments.size):
        raise InputError("--depth-model, --fov and --size cannot be combined with --capture or --depth")
    if not has_measured_depth and (arguments.up or arguments.front):
        raise InputError("--up and --front require the world axes of --capture or --depth; use --angles instead")
    if arguments.segmenter:
        options["segmenter"] = arguments.segmenter
    if arguments.depth_model:
        options["depth_model"] = None if arguments.depth_model == "none" else arguments.depth_model
    check_outputs_are_not_inputs(output_paths, [arguments.image])
    model = load_model(arguments)
    options |= {"excluded": arguments.exclude, "capture": arguments.capture, "field_of_view": arguments.fov}
    capture = read_photo(arguments.image, arguments.click, **options)
    check_outputs_are_not_inputs(output_paths, capture.all_files)
    with attribute_errors_to(arguments.image):
        result = model.complete(capture, arguments.seed, arguments.up, arguments.front, arguments.faces)
    if not has_measured_depth:
        result = move_result_to_origin(result, arguments.size)
    # An .npz capture is the output of a network too.
    has_measured_scale = has_measured_depth and not (arguments.capture and arguments.capture.suffix.lower() == ".npz")
    return write_completion(arguments, result, predicted_scale=not (has_measured_scale or arguments.size))
