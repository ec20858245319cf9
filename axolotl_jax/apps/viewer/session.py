"""The viewer's state and operations, independent of the GUI."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import trimesh
from jaxtyping import Bool, Float
from trimesh.visual import ColorVisuals

from axolotl_jax.apps.editing import edit
from axolotl_jax.completion.model import Model
from axolotl_jax.completion.vertex_colors import compute_observed_mask
from axolotl_jax.errors import InputError
from axolotl_jax.io.capture import Capture
from axolotl_jax.io.mesh_writer import get_vertex_colors, write_mesh
from axolotl_jax.scene import observe_capture
from axolotl_jax.visualization.figures import RESULT_COLOR, make_spread_colors

# The values are the labels of the GUI's dropdown.
COLOR_MODE_VIEWS = "From the views"
COLOR_MODE_OBSERVED = "Observed and generated"
COLOR_MODE_NONE = "Plain"
COLOR_MODES = (COLOR_MODE_VIEWS, COLOR_MODE_OBSERVED, COLOR_MODE_NONE)


class ViewerShape(NamedTuple):
    """A completed or edited mesh, in the session's frame."""

    mesh: trimesh.Trimesh
    observed_mask: Bool[np.ndarray, " vertices"]
    messages: tuple[str, ...]  # Shown in the status panel.


class ViewerSession:
    """One capture and the shapes generated from it.

    Attributes:
        name: Title of the page, and prefix of the names of downloaded files.
        scene: The object and views that were selected from the capture.
        frame: The upright frame near the origin in which everything is displayed.
        observation: The selected views and points, in `frame`.
        shapes: The generated shapes, by name.
    """

    def __init__(self, name: str, capture: Capture, model: Model, up: str | None, front: str | None) -> None:
        model.check_can_complete()
        self._capture = capture
        self._model = model
        self._up = up
        self._front = front
        self.name = name
        self.scene, self.frame, self.observation = observe_capture(
            capture, up, front, denoising=model.config.sampling.denoising
        )
        self.shapes: dict[str, ViewerShape] = {}

    def complete_capture(self, seed: int) -> str:
        """Completes the capture with `seed`, and returns the name of the new shape."""
        result = self._model.complete(self._capture, seed, self._up, self._front)
        fit = result.fit  # Computed lazily, so it must be read before the vertices are transformed.
        messages = list(result.notes)
        if fit.close_share is not None:
            messages.append(f"{fit.close_share:.0%} of the input points lie on the surface.")
        result.mesh.vertices = self.frame.to_model(result.mesh.vertices)
        return self._add_shape(f"Seed {seed}", result.mesh, *messages, *result.complaints)

    def edit_shape(self, shape_name: str, box: Float[np.ndarray, "2 3"], seed: int) -> str:
        """Regenerates the part of a shape inside `box`, given in `frame`, and returns the name of the new shape."""
        mesh = self.shapes[shape_name].mesh
        # `edit` would describe these errors in the coordinates of `frame`, which the user never sees.
        if not ((mesh.vertices > box.min(0)) & (mesh.vertices < box.max(0))).all(1).any():
            raise InputError("the box contains no part of the surface; drag its two corners around the part to change")
        result = edit(self._model, mesh, box, seed=seed)
        message = f"Outside the box, {result.drift.share_within:.1%} of the surface was preserved."
        edit_count = sum(name.startswith("Edit") for name in self.shapes)
        return self._add_shape(f"Edit {edit_count + 1}, seed {seed}", result.mesh, message)

    def make_display_glb(self, shape_name: str, color_mode: str) -> bytes:
        """Returns a shape in `frame` as a GLB file, colored by `color_mode`, one of `COLOR_MODES`."""
        mesh = self._copy_mesh(shape_name, has_view_colors=color_mode == COLOR_MODE_VIEWS)
        if color_mode == COLOR_MODE_OBSERVED:
            mesh.visual = make_spread_colors(1.0 * ~self.shapes[shape_name].observed_mask)
        elif not mesh.visual.kind:  # type: ignore[union-attr]
            mesh.visual = ColorVisuals(mesh, vertex_colors=np.multiply(RESULT_COLOR, 255).astype(np.uint8))
        return _serialize_mesh(mesh, ".glb")

    def make_download(self, shape_name: str, color_mode: str, suffix: str) -> tuple[str, bytes]:
        """Returns the file name and content of a shape in the capture's world frame, in the format of `suffix`.

        It has the colors from the views unless `color_mode` is `COLOR_MODE_NONE`, and never the display's overlay.
        The file stores its up vector, because a download has no fit report.
        """
        mesh = self._copy_mesh(shape_name, has_view_colors=color_mode != COLOR_MODE_NONE)
        mesh.vertices = self.frame.to_world(mesh.vertices)
        file_stem = "-".join([self.name, *re.findall(r"\w+", shape_name.lower())])
        return file_stem + suffix, _serialize_mesh(mesh, suffix, up_vector=self.frame.rotation[1])

    def _copy_mesh(self, shape_name: str, has_view_colors: bool) -> trimesh.Trimesh:
        mesh = self.shapes[shape_name].mesh
        colors = get_vertex_colors(mesh) if has_view_colors and mesh.visual.kind else None  # type: ignore[union-attr]
        return trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=colors, process=False)

    def _add_shape(self, shape_name: str, mesh: trimesh.Trimesh, *messages: str) -> str:
        """Stores `mesh` with its status `messages`, and returns `shape_name`."""
        observed_mask = compute_observed_mask(np.asarray(mesh.vertices), np.asarray(mesh.faces), self.observation)
        summary = f"{shape_name}: {observed_mask.mean():.0%} of the vertices were observed."
        self.shapes[shape_name] = ViewerShape(mesh, observed_mask, (summary, *messages))
        return shape_name


def _serialize_mesh(mesh: trimesh.Trimesh, suffix: str, up_vector: Float[np.ndarray, "3"] | None = None) -> bytes:
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, f"mesh{suffix}")
        write_mesh(path, mesh, up_vector)
        return path.read_bytes()
