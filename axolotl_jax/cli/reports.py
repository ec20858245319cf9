"""The JSON reports and text messages that several commands share."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from axolotl_jax.cli.fit_report import write_fit_report
from axolotl_jax.filesystem import write_file_atomically

if TYPE_CHECKING:
    from axolotl_jax.apps.scenes import SceneResult
    from axolotl_jax.completion.model import Result

MAX_LISTED_FILE_COUNT = 50


class CommandOutput(NamedTuple):
    """The result of a command: the `report` printed with `--json`, the `text` printed without it, and the status."""

    report: dict[str, Any]
    text: str
    exit_status: int = 0


def write_completion(arguments: Namespace, result: Result, **extra_report_fields: Any) -> CommandOutput:
    """Writes the mesh of `result`, its fit report and, with `--picture`, a figure. Returns the report and its text."""
    from axolotl_jax.io.mesh_reader import to_textured_mesh
    from axolotl_jax.io.mesh_writer import describe_unwritten_textures, write_mesh
    from axolotl_jax.visualization.figures import render_result_figure

    mesh_path = arguments.output
    color_messages = _apply_color_option(arguments, result)
    report_fields = _make_result_fields(result) | extra_report_fields
    write_mesh(mesh_path, result.mesh)
    report = write_fit_report(mesh_path, report_fields)
    if arguments.picture:
        with write_file_atomically(arguments.picture) as temporary_path:
            model_frame_mesh = to_textured_mesh(result.mesh).transform_to_frame(result.frame)
            render_result_figure(result.observation, model_frame_mesh).save(temporary_path)
    color_messages += describe_unwritten_textures(mesh_path, result.mesh)
    messages = [*_describe_result(result), *color_messages, f"Wrote {mesh_path}: {_describe_mesh(result)}"]
    return CommandOutput(report, "\n".join(messages))


def write_scene_completion(arguments: Namespace, scene: SceneResult, **extra_report_fields: Any) -> CommandOutput:
    """Writes the GLB of `scene`, its fit report and, with `--picture`, a figure. Returns the report and its text."""
    from axolotl_jax.apps.scenes.pipeline import get_node_name, render_scene_figure, write_scene
    from axolotl_jax.geometry.frames import find_nearest_axis

    results = {get_node_name(instance_id): result for instance_id, result in scene.objects.items()}
    color_messages = {message for result in results.values() for message in _apply_color_option(arguments, result)}
    complaints = [f"{name}: {complaint}" for name, result in results.items() for complaint in result.complaints]
    report_fields = {
        "up": find_nearest_axis(scene.floor.normal),
        "up_vector": scene.floor.normal.tolist(),
        "floor_point": scene.floor.point.tolist(),
        "objects": {name: _make_result_fields(result) for name, result in results.items()},
        "skipped": [{"instance": instance_id, "reason": reason} for instance_id, reason in scene.skipped.items()],
        "complaints": complaints,
    }
    write_scene(arguments.output, scene)
    report = write_fit_report(arguments.output, report_fields | extra_report_fields)
    if arguments.picture:
        with write_file_atomically(arguments.picture) as temporary_path:
            render_scene_figure(scene).save(temporary_path)
    messages = [
        *(f"{name}: {_describe_mesh(result)}" for name, result in results.items()),
        *(f"{name}: {note}" for name, result in results.items() for note in result.notes),
        *color_messages,
        *complaints,
        *(f"Skipped instance {instance_id}: {reason}" for instance_id, reason in scene.skipped.items()),
        f"Wrote {arguments.output}: {len(results)} object(s)",
    ]
    return CommandOutput(report, "\n".join(messages))


def format_extents(extents: Iterable[float]) -> str:
    """Returns bounding box `extents` as text, such as `0.2 × 0.4 × 0.3`."""
    return " × ".join(f"{extent:.3g}" for extent in extents)


def format_skipped_files(skipped: list[dict[str, str]]) -> list[str]:
    """Returns one message for each `{file, reason}` of `skipped`, truncated to `MAX_LISTED_FILE_COUNT`."""
    messages = [f"Skipped {entry['file']}: {entry['reason']}" for entry in skipped[:MAX_LISTED_FILE_COUNT]]
    if len(skipped) > MAX_LISTED_FILE_COUNT:
        messages.append(f"... and {len(skipped) - MAX_LISTED_FILE_COUNT:,} more; use --json to list them all")
    return messages


def format_comparison(summary: dict[str, Any]) -> list[str]:
    """Returns one message for each paired difference in the `summary` of `compare_results`, then its notes."""
    messages = []
    for pair in summary["differences"]:
        interval = pair["f_score_difference_interval"]
        interval_text = f" (95% CI: {interval[0]:+.3f} to {interval[1]:+.3f})" if interval else ""
        messages.append(
            f"{pair['method']} vs. {pair['against']}, {pair['scenario']}: "
            f"F-score {pair['f_score_difference']:+.3f}{interval_text}; "
            f"better on {pair['better']} and worse on {pair['worse']} of {pair['objects']} objects"
        )
    return messages + summary["notes"]


def _make_result_fields(result: Result) -> dict[str, Any]:
    """Returns the entries of a fit report that describe `result`."""
    from axolotl_jax.apps.scenes.floor import get_ground_plane

    ground_plane = get_ground_plane(result)
    return {
        "up": result.up,
        "up_vector": result.frame.rotation[1].tolist(),
        "front_vector": result.frame.rotation[2].tolist(),
        "ground_normal": ground_plane.normal.tolist() if ground_plane else None,
        "views": result.views,
        "points": result.observation.point_count,
        "dropped_points": result.dropped_point_count,
        "assumed": result.assumed,
        "notes": result.notes,
        "fit": asdict(result.fit),
        "repair": asdict(result.repair) if result.repair else None,
        "complaints": result.complaints,
    }


def _describe_result(result: Result) -> list[str]:
    """Returns messages on the inputs that `result` used, what it assumed, and how well it fits."""
    inputs = []
    if result.observation.view_count:
        view_names = f" ({', '.join(result.views)})" if result.views else ""
        inputs.append(f"{result.observation.view_count} view(s){view_names}")
    if result.observation.point_count:
        inputs.append(f"{result.observation.point_count:,} points")
    messages = [f"Used {' and '.join(inputs)}", *result.assumed, *result.notes]
    fit = result.fit
    if fit.point_distance is not None:
        relative_distance = fit.point_distance / result.mesh.extents.max()
        messages.append(
            f"Mean point-to-mesh distance: {fit.point_distance:.3g} ({relative_distance:.1%} of the mesh size)"
        )
    if fit.silhouette_overlap:
        messages.append(f"Silhouette IoU: {', '.join(f'{iou:.2f}' for iou in fit.silhouette_overlap)}")
    if result.repair:
        messages.append(result.repair.describe())
    return [*messages, *result.complaints]


def _describe_mesh(result: Result) -> str:
    from axolotl_jax.mesh.topology import describe_topology

    topology = describe_topology(result.mesh.faces)
    return (
        f"{len(result.mesh.faces):,} faces in {result.fit.components} {topology} component(s), "
        f"{format_extents(result.mesh.extents)}"
    )


def _apply_color_option(arguments: Namespace, result: Result) -> list[str]:
    """Recolors `result.mesh` in place according to `--colour`, and returns the messages that explain the colors."""
    from trimesh.visual import ColorVisuals

    from axolotl_jax.visualization.figures import make_spread_colors

    if arguments.colour == "none":
        result.mesh.visual = ColorVisuals(result.mesh)
    elif arguments.colour != "views" and result.spread is not None and arguments.output.suffix.lower() != ".stl":
        result.mesh.visual = make_spread_colors(result.spread * result.frame.scale)
        return ["Vertex colors: gray where the seeds agree, red where they differ by at least 2.5% of the mesh size"]
    elif arguments.colour == "spread":
        return ["Ignored --colour spread: it requires --seeds 2 or more, and an output format other than STL"]
    return []
