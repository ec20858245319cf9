"""Render a view of a mesh to paint on, as input for `axolotl edit`.

The camera is written to the same path with the suffix .json.

example:
  axolotl render mesh.glb -o view.png --azimuth 90
"""

from argparse import ArgumentParser, Namespace

from axolotl_jax.cli.argument_types import make_int_parser, parse_finite_float, parse_image_path
from axolotl_jax.cli.arguments import add_mesh_input_arguments, check_outputs_are_not_inputs, resolve_mesh_up
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_file_atomically, write_json


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl render` to `parser`."""
    add_mesh_input_arguments(parser)
    parser.add_argument("-o", "--output", type=parse_image_path, metavar="PNG", required=True, help="output image")
    parser.add_argument(
        "--azimuth",
        type=parse_finite_float,
        default=30,
        metavar="DEGREES",
        help="camera azimuth, from the front (+Z) toward +X (default: 30)",
    )
    parser.add_argument(
        "--elevation",
        type=parse_finite_float,
        default=15,
        metavar="DEGREES",
        help="camera elevation above the horizon (default: 15)",
    )
    parser.add_argument(
        "--size", type=make_int_parser(64, 4096), default=512, help="image width and height in pixels (default: 512)"
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the image and its camera file, and returns their paths."""
    from PIL import Image

    from axolotl_jax.apps.editing import render_editable_view
    from axolotl_jax.io.mesh_reader import read_mesh
    from axolotl_jax.io.nerfstudio import serialize_camera
    from axolotl_jax.io.referenced_files import list_mesh_files

    image_path = arguments.output
    camera_path = image_path.with_suffix(".json")
    mesh = read_mesh(arguments.mesh)
    check_outputs_are_not_inputs([image_path, camera_path], list_mesh_files(arguments.mesh))
    if camera_path.exists() and b'"written_by": "axolotl render"' not in camera_path.read_bytes():
        raise InputError(
            f"refusing to overwrite {camera_path}: it was not written by `axolotl render`; choose another --output"
        )
    up_axis, _ = resolve_mesh_up(arguments)
    view = render_editable_view(mesh, arguments.azimuth, arguments.elevation, arguments.size, up_axis)
    with write_file_atomically(image_path) as temporary_path:
        Image.fromarray(view.image).save(temporary_path)
        frame = {"file_path": image_path.name, **serialize_camera(view.camera, arguments.size, arguments.size)}
        write_json(camera_path, {"written_by": "axolotl render", "frames": [frame]})
    text = f"Wrote {image_path} and {camera_path}. Paint on the image, then pass both to `axolotl edit`."
    return CommandOutput({"view": str(image_path), "camera": str(camera_path)}, text)
