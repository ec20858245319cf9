"""Summarize a capture, and visualize the observation that a model would receive.

Accepts the inputs and input options of `complete`. Does not load model weights.

example:
  axolotl inspect capture/ -o observation.png
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from axolotl_jax.cli.argument_types import parse_image_path
from axolotl_jax.cli.capture_arguments import add_capture_arguments, read_capture
from axolotl_jax.cli.reports import CommandOutput
from axolotl_jax.errors import attribute_errors_to
from axolotl_jax.filesystem import write_file_atomically

if TYPE_CHECKING:
    from axolotl_jax.io.capture import Capture
    from axolotl_jax.scene import ObservedScene


def add_arguments(parser: ArgumentParser) -> None:
    """Adds the arguments of `axolotl inspect` to `parser`."""
    add_capture_arguments(parser)
    parser.add_argument("-o", "--output", type=parse_image_path, metavar="PNG", help="output figure (default: none)")


def run_command(arguments: Namespace) -> CommandOutput:
    """Selects the object and its views, optionally writes a figure, and returns what was selected and estimated."""
    from axolotl_jax.scene.point_filters import format_point
    from axolotl_jax.visualization.inspection import render_inspection_figure

    figure_path = arguments.output
    capture = read_capture(arguments, figure_path)
    with attribute_errors_to(arguments.input):
        scene, _, observation = _observe_object_or_full_scene(capture, arguments.up, arguments.front)
    view_names = [view.name for view in scene.views]
    view_count = len(capture.views)
    if capture.picture is not None:
        view_count += 1

    messages = [f"Read {view_count:,} view(s) and selected {scene.point_count:,} object points"]
    if scene.bounds is not None:
        messages.append(f"Bounding box: {format_point(scene.bounds[0])} to {format_point(scene.bounds[1])}")
    if view_names:
        messages.append(f"Selected views: {', '.join(view_names)}")
    messages += [*scene.assumed, *scene.notes]
    if figure_path:
        with write_file_atomically(figure_path) as temporary_path:
            render_inspection_figure(observation, view_names).save(temporary_path)
        messages.append(f"Wrote {figure_path}")
    report = {
        "views": view_count,
        "points": scene.point_count,
        "dropped_points": scene.dropped_point_count,
        "bounds": None if scene.bounds is None else scene.bounds.tolist(),
        "chosen_views": view_names,
        "up": scene.orientation.up,
        "up_vector": scene.orientation.rotation[1].tolist(),
        "front_vector": scene.orientation.rotation[2].tolist(),
        "assumed": scene.assumed,
        "notes": scene.notes,
        "picture": str(figure_path) if figure_path else None,
    }
    return CommandOutput(report, "\n".join(messages))


def _observe_object_or_full_scene(capture: Capture, up: str | None, front: str | None) -> ObservedScene:
    """Returns the selected object, or all points of `capture` if none is selected, to help choose --box or --pick."""
    from axolotl_jax.scene import NoObjectSelectedError, ObservedScene, Scene, observe_capture
    from axolotl_jax.scene.object_selection import get_scene_points

    try:
        return observe_capture(capture, up, front, denoising=True)
    except NoObjectSelectedError as error:
        points = get_scene_points(capture)
        if points is None:
            raise
        scene = Scene.from_unsegmented_points(capture, points, up, front)
        return ObservedScene.from_scene(replace(scene, notes=(*scene.notes, f"Showing the full scene: {error}.")))
