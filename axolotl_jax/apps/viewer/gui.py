"""The viewer's 3D scene and controls."""

import html
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import viser
from jaxtyping import Float, UInt8
from scipy.spatial.transform import Rotation

from axolotl_jax.apps.viewer.session import COLOR_MODE_OBSERVED, COLOR_MODES, ViewerSession
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.subsampling import subsample_points
from axolotl_jax.io.mesh_writer import OUTPUT_SUFFIXES
from axolotl_jax.visualization.figures import NEAR_POINT_COLOR

MAX_DISPLAYED_POINT_COUNT = 30_000
MAX_FRUSTUM_DISTANCE = 1.7
INITIAL_CAMERA_POSITION = (4.2, 1.2, 1.2)
INITIAL_FIELD_OF_VIEW = np.radians(40)
INITIAL_BOX_CORNERS = np.array([[0.4, 0.1, 0.4], [-0.4, 0.6, -0.4]])
BOX_COLOR = (60, 130, 240)
# Dark enough that a white object stands out, and light enough that a black one does.
BACKGROUND_COLOR = (125, 132, 143)
FRUSTUM_COLOR = (255, 255, 255)
VIEW_COLUMN_COUNT = 3
MAX_SEED = 2**31 - 1
NO_SHAPE_LABEL = "None yet"


class ViewerGui:
    """Adds the scene nodes and controls for `session` to `server`, and handles their events."""

    def __init__(self, server: viser.ViserServer, session: ViewerSession) -> None:
        self._scene = server.scene
        self._session = session
        self._job_lock = threading.Lock()
        gui: Any = server.gui  # mypy infers the wrong types for viser's property setters.
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.main_panel.dock_right()
        server.scene.set_up_direction("+y")
        server.scene.configure_default_lights(cast_shadow=False)
        server.scene.set_background_image(np.full((2, 2, 3), BACKGROUND_COLOR, np.uint8), "png")
        server.initial_camera.position = INITIAL_CAMERA_POSITION
        server.initial_camera.fov = INITIAL_FIELD_OF_VIEW

        gui.add_html(_format_paragraphs(session.name, *session.scene.assumed, *session.scene.notes))
        self._input_checkboxes = {}
        for label, node in self._add_input_nodes().items():
            checkbox = gui.add_checkbox(label, True)
            checkbox.on_update(partial(_sync_visibility, node))
            self._input_checkboxes[label] = checkbox

        self._seed_input = gui.add_number("Seed", 0, min=0, max=MAX_SEED, step=1)
        complete_button = gui.add_button("Complete")
        complete_button.on_click(lambda _: self._run_job("Completing", self._complete_capture))
        self._shape_dropdown = gui.add_dropdown("Shape", [NO_SHAPE_LABEL])
        self._color_dropdown = gui.add_dropdown("Color", COLOR_MODES)
        edit_checkbox = gui.add_checkbox("Edit with a box", False)
        regenerate_button = gui.add_button("Regenerate the box", visible=False)
        regenerate_button.on_click(lambda _: self._run_job("Editing", self._edit_selected_shape))
        self._format_dropdown = gui.add_dropdown("Format", OUTPUT_SUFFIXES)
        self._download_button = gui.add_button("Download", disabled=True)
        self._download_button.on_click(self._send_download)
        # The progress of a job and the description of a shape change independently, so each has its own panel.
        self._job_panel = gui.add_html(_format_paragraphs("Press Complete."))
        self._shape_panel = gui.add_html("")
        if session.observation.images is not None:
            gui.add_image(_tile_views(session.observation.images), label="Input views")
        self._job_buttons = (complete_button, regenerate_button)

        box_node = server.scene.add_frame("/box", show_axes=False, visible=False)
        self._corner_handles = [
            server.scene.add_transform_controls(
                f"/box/{index}", 0.3, disable_rotations=True, depth_test=False, position=corner
            )
            for index, corner in enumerate(INITIAL_BOX_CORNERS)
        ]
        self._box_mesh = server.scene.add_box("/box/mesh", BOX_COLOR, opacity=0.25, cast_shadow=False)
        self._update_box_mesh()
        for corner_handle in self._corner_handles:
            corner_handle.on_update(self._update_box_mesh)
        for dropdown in (self._shape_dropdown, self._color_dropdown):
            dropdown.on_update(self._display_selected_shape)
        for handle in (box_node, regenerate_button):
            edit_checkbox.on_update(partial(_sync_visibility, handle))

    def _add_input_nodes(self) -> dict[str, Any]:
        """Adds the observed points and the camera frustums to the scene, and returns their nodes by checkbox label."""
        nodes: dict[str, Any] = {}
        observation = self._session.observation
        if observation.points is not None:
            points = subsample_points(observation.points, MAX_DISPLAYED_POINT_COUNT)
            nodes["Points"] = self._scene.add_point_cloud("/points", points, tuple(NEAR_POINT_COLOR), point_size=0.008)
        if observation.cameras is not None and observation.images is not None:
            # The frustums have no images, which would hide the object from the directions that were observed.
            nodes["Cameras"] = self._scene.add_frame("/views", show_axes=False)
            for view_index, image in enumerate(observation.images):
                camera = observation.cameras[view_index]
                # Move a distant frustum along its line of sight, so that it fits in the viewport with the object.
                distance_scale = min(MAX_FRUSTUM_DISTANCE / np.linalg.norm(camera.centers), 1)
                self._scene.add_camera_frustum(
                    f"/views/{view_index}",
                    fov=2 * np.arctan(len(image) / 2 / float(camera.intrinsics[1])),
                    aspect=1,
                    scale=0.17,
                    thickness=0.004,
                    color=FRUSTUM_COLOR,
                    wxyz=Rotation.from_matrix(camera.rotations).as_quat(scalar_first=True),
                    position=np.asarray(camera.centers) * distance_scale,
                )
        return nodes

    def _run_job(self, busy_label: str, create_shape: Callable[[int], str]) -> None:
        """Calls `create_shape(seed)` and displays the shape whose name it returns. Does nothing during another job."""
        if not self._job_lock.acquire(blocking=False):
            return
        job_message = ""
        try:
            # The seed advances before the job, so that a seed entered during the job is kept.
            seed = int(self._seed_input.value)
            self._seed_input.value = (seed + 1) % (MAX_SEED + 1)
            self._job_panel.content = _format_paragraphs(
                f"{busy_label} with seed {seed}. The first run is slower because it compiles."
            )
            for button in self._job_buttons:
                button.disabled = True
            shape_name = create_shape(seed)
            self._shape_dropdown.options = list(self._session.shapes)
            self._download_button.disabled = False
            self._shape_dropdown.value = shape_name
            self._display_selected_shape()
        except InputError as error:
            job_message = f"Error: {error}."
        except Exception:
            job_message = "Internal error. See the traceback in the terminal."
            raise
        finally:
            self._job_panel.content = _format_paragraphs(job_message) if job_message else ""
            for button in self._job_buttons:
                button.disabled = False
            self._job_lock.release()

    def _complete_capture(self, seed: int) -> str:
        """Completes the capture, and returns the name of the new shape."""
        shape_name = self._session.complete_capture(seed)
        if "Points" in self._input_checkboxes and len(self._session.shapes) == 1:
            self._input_checkboxes["Points"].value = False  # The points would occlude the mesh.
        return shape_name

    def _edit_selected_shape(self, seed: int) -> str:
        """Regenerates the selected shape inside the box, and returns the name of the new shape."""
        if self._shape_dropdown.value == NO_SHAPE_LABEL:
            raise InputError("there is no shape to edit; press Complete first")
        return self._session.edit_shape(self._shape_dropdown.value, self._get_box_corners(), seed)

    def _display_selected_shape(self, _event: object = None) -> None:
        shape_name = self._shape_dropdown.value
        if shape_name == NO_SHAPE_LABEL:
            return
        color_mode = self._color_dropdown.value
        self._scene.add_glb("/shape", self._session.make_display_glb(shape_name, color_mode), receive_shadow=False)
        messages = list(self._session.shapes[shape_name].messages)
        if color_mode == COLOR_MODE_OBSERVED:
            messages.append("Gray vertices were observed; red vertices were generated. Downloads omit this overlay.")
        self._shape_panel.content = _format_paragraphs(*messages)

    def _get_box_corners(self) -> Float[np.ndarray, "2 3"]:
        return np.array([handle.position for handle in self._corner_handles])

    def _update_box_mesh(self, _event: object = None) -> None:
        corners = self._get_box_corners()
        self._box_mesh.position = corners.mean(0)
        self._box_mesh.dimensions = tuple(np.ptp(corners, axis=0))

    def _send_download(self, event: viser.GuiEvent) -> None:
        assert event.client
        file_name, content = self._session.make_download(
            self._shape_dropdown.value, self._color_dropdown.value, self._format_dropdown.value
        )
        event.client.send_file_download(file_name, content, save_immediately=True)


def _tile_views(images: UInt8[np.ndarray, "views height width channels"]) -> UInt8[np.ndarray, "rows columns 3"]:
    """Returns `images` in rows of at most `VIEW_COLUMN_COUNT`, with the last row padded by white."""
    column_count = min(len(images), VIEW_COLUMN_COUNT)
    padding = [(0, -len(images) % column_count), (0, 0), (0, 0), (0, 0)]
    tiles = np.pad(images[..., :3], padding, constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in np.split(tiles, len(tiles) // column_count)])


def _sync_visibility(handle: Any, event: viser.GuiEvent) -> None:
    """Shows or hides `handle` according to the checkbox that raised `event`."""
    handle.visible = event.target.value


def _format_paragraphs(*messages: str) -> str:
    """Returns `messages` as escaped HTML paragraphs."""
    return "".join(f'<p style="margin: 0.4em 0.9em; font-size: 0.8em">{html.escape(text)}</p>' for text in messages)
