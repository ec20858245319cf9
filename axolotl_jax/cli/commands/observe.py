"""Render occluded RGB-D views of a mesh, as a synthetic capture for `axolotl complete`.

The output is a nerfstudio directory in the coordinate frame of the mesh, which must be +Y up. Camera targets and
distances are randomized, so that the cameras do not reveal the bounding box of the full object.

example:
  axolotl observe mesh.glb -o capture --views 1 --occluders 3
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from axolotl_jax.cli.argument_types import make_int_parser
from axolotl_jax.cli.arguments import add_output_argument, add_seed_argument, check_outputs_are_not_inputs
from axolotl_jax.cli.reports import CommandOutput


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl observe` to `parser`."""
    parser.add_argument("mesh", type=Path, metavar="MESH", help="input mesh file")
    add_output_argument(parser, "CAPTURE", "output directory")
    parser.add_argument(
        "--views", type=make_int_parser(1, 150), default=6, metavar="N", help="number of views (default: 6)"
    )
    parser.add_argument(
        "--occluders", type=make_int_parser(0, 100), default=3, metavar="N", help="number of occluders (default: 3)"
    )
    parser.add_argument(
        "--size", type=make_int_parser(16, 2048), default=512, help="image width and height in pixels (default: 512)"
    )
    parser.add_argument(
        "--centred", action="store_true", help="use the paper's cameras, which look at the center of the object"
    )
    add_seed_argument(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the capture, and returns its view count, point count and occluded fraction."""
    import numpy as np

    from axolotl_jax.eval.protocol import Scenario, render_observation
    from axolotl_jax.io.capture import Capture
    from axolotl_jax.io.mesh_reader import read_mesh
    from axolotl_jax.io.nerfstudio import write_nerfstudio
    from axolotl_jax.io.referenced_files import list_mesh_files

    check_outputs_are_not_inputs([arguments.output], list_mesh_files(arguments.mesh))
    mesh, frame = read_mesh(arguments.mesh).normalize_to_model_frame()
    scenario = Scenario(arguments.views, arguments.occluders, true_frame=arguments.centred)
    rng = np.random.default_rng(arguments.seed)
    observation, occluded_fraction = render_observation(rng, mesh, scenario, arguments.size)
    write_nerfstudio(arguments.output, Capture.from_observation(observation, frame))
    report = {"views": arguments.views, "points": observation.point_count, "hidden_share": occluded_fraction}
    text = f"Wrote {arguments.output}: {arguments.views} view(s), {occluded_fraction:.0%} of the object pixels occluded"
    return CommandOutput(report, text)
