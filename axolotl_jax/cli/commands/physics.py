"""Export a mesh as a rigid body in MJCF and URDF, with a convex decomposition, mass and inertia.

The body is +Z up, in meters, with its base at the origin. The output of `complete --instance all` becomes one MuJoCo
scene, with a body for each object and their supporting plane as its floor. Requires the `physics` extra.

example:
  axolotl physics bottle.glb -o bottle --density 950
  axolotl physics table.glb -o table
"""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from axolotl_jax.cli.argument_types import make_int_parser, parse_positive_float
from axolotl_jax.cli.arguments import add_mesh_input_arguments, add_output_argument, check_outputs_are_not_inputs
from axolotl_jax.cli.fit_report import read_mesh_metadata
from axolotl_jax.cli.reports import CommandOutput, format_extents
from axolotl_jax.errors import InputError

if TYPE_CHECKING:
    from axolotl_jax.apps.physics import RigidBody

METERS_PER_UNIT = {"m": 1, "cm": 0.01, "mm": 0.001, "in": 0.0254}
# A body whose largest extent is outside this range probably has the wrong unit.
MIN_TYPICAL_SIZE_METERS = 0.005
MAX_TYPICAL_SIZE_METERS = 10


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl physics` to `parser`."""
    add_mesh_input_arguments(parser)
    add_output_argument(parser, "DIR", "output directory for object.xml, object.urdf and their meshes")
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--density",
        type=parse_positive_float,
        default=1000,
        metavar="KG_M3",
        help="uniform density (default: 1000, that of water)",
    )
    group.add_argument("--mass", type=parse_positive_float, metavar="KG", help="total mass")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--unit", choices=METERS_PER_UNIT, default="m", help="length unit of the mesh (default: m)")
    group.add_argument("--size", type=parse_positive_float, metavar="METERS", help="largest extent of the body")
    parser.add_argument(
        "--parts",
        type=make_int_parser(1, 256),
        default=32,
        metavar="N",
        help="maximum number of convex hulls (default: 32)",
    )
    parser.add_argument("--name", help="body name (default: the mesh's file name without its suffix)")
    parser.add_argument(
        "--scene",
        action="store_true",
        help="make a body of each top-level node of a glTF file (default for the output of complete --instance all)",
    )


def run_command(arguments: Namespace) -> CommandOutput:
    """Writes the simulator files, and returns the mass properties of the body or bodies."""
    from axolotl_jax.apps.physics import write_physics, write_physics_scene
    from axolotl_jax.io.referenced_files import list_mesh_files
    from axolotl_jax.io.scene_file import read_floor

    check_outputs_are_not_inputs([arguments.output], list_mesh_files(arguments.mesh))
    metadata = read_mesh_metadata(arguments.mesh)
    if metadata.get("predicted_scale") and not arguments.size:
        raise InputError(
            "its scale was predicted from a photograph and can be several times off; "
            "set `size` to the object's largest extent in meters",
            path=arguments.mesh,
        )
    options: dict[str, Any] = {name: vars(arguments)[name] for name in ("density", "mass", "size", "parts", "name")}
    options["scale"] = METERS_PER_UNIT[arguments.unit]
    if arguments.scene or read_floor(arguments.mesh):
        bodies = write_physics_scene(arguments.mesh, arguments.output, up=arguments.up, **options)
        report = {
            "folder": str(arguments.output),
            "bodies": {name: _make_body_report(body) for name, body in bodies.items()},
        }
        messages = [f"{name}: {message}" for name, body in bodies.items() for message in _describe_body(body)]
        messages.append(f"Wrote scene.xml and a directory for each of its {len(bodies)} bodies to {arguments.output}")
        return CommandOutput(report, "\n".join(messages))

    # A completed mesh is cut off at its ground plane, whose normal may differ slightly from the up vector.
    up_vector = None if arguments.up else metadata.get("ground_normal") or metadata.get("up_vector")
    up = up_vector or arguments.up or metadata.get("up", "+y")
    body = write_physics(arguments.mesh, arguments.output, up=up, **options)
    up_text = "({:.3f}, {:.3f}, {:.3f}), as recorded for the mesh".format(*up_vector) if up_vector else up
    messages = [
        f"Up: {up_text}",
        *_describe_body(body),
        f"Wrote object.xml, object.urdf, scene.xml and {len(body.convex_hulls)} convex hull(s) to {arguments.output}",
    ]
    return CommandOutput({"folder": str(arguments.output), **_make_body_report(body)}, "\n".join(messages))


def _make_body_report(body: RigidBody) -> dict[str, Any]:
    return {
        "size": body.mesh.extents.tolist(),
        "volume": body.volume,
        "mass": body.mass,
        "centre_of_mass": body.center_of_mass.tolist(),
        "inertia": body.inertia.tolist(),
        "parts": len(body.convex_hulls),
        "notes": body.notes,
        "body_from_mesh": body.body_from_mesh.tolist(),
        "position": body.position.tolist(),
    }


def _describe_body(body: RigidBody) -> list[str]:
    """Returns the notes of `body`, its size and mass, and a warning if the size is implausible."""
    messages = [*body.notes, f"Size: {format_extents(body.mesh.extents)} m; mass: {body.mass:.4g} kg"]
    if not MIN_TYPICAL_SIZE_METERS < body.mesh.extents.max() < MAX_TYPICAL_SIZE_METERS:
        messages.append("If this size is wrong, set --unit or --size")
    return messages
