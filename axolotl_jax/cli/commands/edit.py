"""Regenerate a region of a mesh, selected by a box or by painting over a rendered view.

Outside the region, the faces, UVs, materials and textures are preserved, and holes are filled.

example:
  axolotl edit mesh.glb --box -0.5 0.2 -0.5 0.5 0.6 0.5 -o edited.glb
  axolotl edit mesh.glb --view painted.png --camera view.json -o edited.glb
"""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

from axolotl_jax.cli.arguments import (
    add_mesh_input_arguments,
    add_mesh_output_arguments,
    add_model_argument,
    add_sampling_arguments,
    add_seed_argument,
    check_outputs_are_not_inputs,
    get_mesh_output_paths,
    load_model,
    resolve_mesh_up,
)
from axolotl_jax.cli.capture_arguments import BOX_METAVARS
from axolotl_jax.cli.fit_report import read_fit_report, write_fit_report
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import InputError, attribute_errors_to
from axolotl_jax.filesystem import write_file_atomically


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl edit` to `parser`."""
    add_mesh_input_arguments(parser)
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "--box", nargs=6, type=float, metavar=BOX_METAVARS, help="two opposite corners, in the mesh's coordinate frame"
    )
    group.add_argument(
        "--view", type=Path, metavar="IMAGE", help="image from `axolotl render`, painted to show the target shape"
    )
    parser.add_argument(
        "--camera", type=Path, metavar="JSON", help="camera file of --view (default: its path with the suffix .json)"
    )
    parser.add_argument(
        "--mask",
        type=Path,
        metavar="IMAGE",
        help="edit mask, white where the shape may change (default: the painted pixels)",
    )
    add_mesh_output_arguments(parser)
    parser.add_argument(
        "--remesh", action="store_true", help="replace the whole surface with one watertight mesh with vertex colors"
    )
    add_model_argument(parser)
    add_seed_argument(parser)
    add_sampling_arguments(parser)


def run_command(arguments: Namespace) -> CommandOutput:
    """Edits the mesh, writes the result, and returns its drift and topology metrics."""
    from axolotl_jax.apps.editing import Painting, edit
    from axolotl_jax.io.mesh_reader import read_mesh
    from axolotl_jax.io.mesh_writer import describe_unwritten_textures, write_mesh
    from axolotl_jax.io.referenced_files import list_mesh_files
    from axolotl_jax.io.source_reader import read_source_mesh
    from axolotl_jax.mesh.components import count_open_edges, label_connected_components
    from axolotl_jax.mesh.repair import describe_boundaries, locate_boundaries
    from axolotl_jax.mesh.topology import describe_topology
    from axolotl_jax.visualization.figures import render_result_figure

    output_paths = get_mesh_output_paths(arguments)
    up_axis, up_vector = resolve_mesh_up(arguments)
    camera_path = _resolve_camera_path(arguments)
    painting = Painting.read(arguments.view, camera_path, arguments.mask) if camera_path else None
    mesh = read_source_mesh(arguments.mesh)
    input_paths = [*list_mesh_files(arguments.mesh), arguments.view, camera_path, arguments.mask]
    check_outputs_are_not_inputs(output_paths, input_paths)
    model = load_model(arguments)
    with attribute_errors_to(arguments.mesh):
        result = edit(model, mesh, arguments.box, painting, arguments.seed, up_axis, arguments.faces, arguments.remesh)

    write_mesh(arguments.output, result.mesh)
    if arguments.picture:
        with write_file_atomically(arguments.picture) as temporary_path:
            edited_mesh = read_mesh(arguments.output).transform_to_frame(result.frame)
            original_mesh = mesh.textured.transform_to_frame(result.frame)
            render_result_figure(result.observation, edited_mesh, original_mesh).save(temporary_path)
    drift = result.drift
    faces = result.mesh.faces
    component_count = int(label_connected_components(faces).max()) + 1
    open_boundaries = locate_boundaries(result.mesh)
    input_report = read_fit_report(arguments.mesh)
    report_fields = {
        "drift": asdict(drift),
        "components": component_count,
        "open_edges": count_open_edges(faces),
        "open_boundaries": open_boundaries,
        "remeshed": result.is_remeshed,
        "region_share": result.region_share,
        "up": up_axis,
        "up_vector": up_vector,
        "ground_normal": None if arguments.up else input_report.get("ground_normal"),
        "predicted_scale": input_report.get("predicted_scale", False),
    }
    report = write_fit_report(arguments.output, report_fields)
    messages = [
        f"The region contained {result.region_share:.0%} of the surface",
        f"Outside the region, {drift.share_within:.2%} of the surface moved by less than 0.5% of the mesh size",
        f"Drift: mean {drift.mean:.2g}, 99th percentile {drift.percentile_99:.2g}",
        *describe_unwritten_textures(arguments.output, result.mesh),
    ]
    if result.is_remeshed and not arguments.remesh:
        messages.append(f"Remeshed the whole surface, with vertex colors, to meet --faces {arguments.faces}")
    if open_boundaries:
        messages.append(f"{describe_boundaries(open_boundaries)}; --remesh gives open sheets a thickness")
    topology = describe_topology(faces)
    messages.append(f"Wrote {arguments.output}: {len(faces):,} faces in {component_count} {topology} component(s)")
    return CommandOutput(report, "\n".join(messages))


def _resolve_camera_path(arguments: Namespace) -> Path | None:
    """Returns the camera file of `--view`, or None for an edit with `--box`."""
    if not arguments.view:
        if arguments.camera or arguments.mask:
            raise InputError("--camera and --mask require --view, and cannot be combined with --box")
        return None
    if arguments.camera:
        return arguments.camera
    camera_path = arguments.view.with_suffix(".json")
    if arguments.view.exists() and not camera_path.exists():
        raise InputError(
            f"camera file {camera_path} not found; pass the one from `axolotl render` as --camera",
            path=arguments.view,
        )
    return camera_path
