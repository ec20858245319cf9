"""The figure of `axolotl inspect`: each view with its labels and projected points, then the points and cameras."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw, ImageFont, ImageOps

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.cameras import Cameras, look_at, project_points, sample_image_at_points
from axolotl_jax.observation import Observation
from axolotl_jax.visualization.figures import FAR_POINT_COLOR, NEAR_POINT_COLOR, render_points
from axolotl_jax.visualization.layout import Panel, add_border, make_image_grid

# In pixels.
PANEL_SIZE = 256
CAPTION_HEIGHT = 22
OVERVIEW_IMAGE_SIZE = 2 * PANEL_SIZE
MAX_NAME_LENGTH = 32
MAX_OVERLAY_POINT_COUNT = 1500
CAMERA_COLOR = (40, 100, 200)
GROUND_COLOR = (90, 170, 90)
# Indexed by label: FREE, OBJECT, UNKNOWN.
LABEL_COLORS = np.array([(255, 255, 255), (115, 173, 242), (128, 128, 128)], np.uint8)
OVERVIEW_CAMERA_CENTERS = {"From the front": (0, 0.4, 4), "From the side": (4, 0.4, 0), "From above": (0, 4, 0.01)}
# Each camera's marker is drawn in the camera's direction, at this distance from the origin.
CAMERA_MARKER_DISTANCE = 1.2


def render_inspection_figure(observation: Observation, view_names: Sequence[str]) -> Image.Image:
    """Returns a figure of the model's input. `view_names` has one name per view of `observation`, or is empty."""
    image_panels = []
    label_panels = []
    for view_index in range(observation.view_count):
        assert observation.images is not None
        name = view_names[view_index][-MAX_NAME_LENGTH:] if view_names else ""
        image = Image.fromarray(observation.images[view_index]).convert("RGB")
        image_panels.append((f"{view_index + 1}: {name}", image))
        label_image = Image.fromarray(_render_label_overlay(observation, view_index))
        label_panels.append(("Blue: object. Gray: unknown", label_image))
    rows = [image_panels, label_panels] if observation.view_count else []
    if observation.points is not None or observation.cameras is not None:
        camera_centers = np.array(list(OVERVIEW_CAMERA_CENTERS.values()), float)
        cameras = look_at(camera_centers, np.zeros((1, 3)), OVERVIEW_IMAGE_SIZE)
        overview_panels = [
            (title, _render_overview(observation, cameras[index]))
            for index, title in enumerate(OVERVIEW_CAMERA_CENTERS)
        ]
        rows.append(overview_panels)

    image_size = (PANEL_SIZE - 4, PANEL_SIZE - 4)
    panel_rows = [
        [
            Panel(title, add_border(ImageOps.contain(image, image_size, Image.Resampling.LANCZOS)))
            for title, image in row
        ]
        for row in rows
    ]
    return make_image_grid(panel_rows, (PANEL_SIZE, PANEL_SIZE), CAPTION_HEIGHT)


def _render_label_overlay(observation: Observation, view_index: int) -> UInt8[np.ndarray, "height width 3"]:
    """Returns a view's labels with a subset of the points projected onto them, which shows any misalignment."""
    assert observation.labels is not None
    labels = observation.labels[view_index]
    image = LABEL_COLORS[labels]
    if observation.points is None or observation.cameras is None:
        return image
    points = observation.points[:: len(observation.points) // MAX_OVERLAY_POINT_COUNT + 1]
    index_image = np.arange(labels.size).reshape(labels.shape)
    pixel_indices, depths = sample_image_at_points(observation.cameras[view_index], points, index_image, -1)
    is_in_image = pixel_indices >= 0
    relative_depths = ((depths - depths.min()) / (np.ptp(depths) + 1e-9))[is_in_image, None]
    colors = NEAR_POINT_COLOR * (1 - relative_depths) + FAR_POINT_COLOR * relative_depths
    width = labels.shape[1]
    # Each point covers 2×2 pixels.
    for offset in 0, 1, width, width + 1:
        image.reshape(-1, 3)[np.minimum(pixel_indices[is_in_image] + offset, labels.size - 1)] = colors
    return image


def _render_overview(observation: Observation, camera: Cameras) -> Image.Image:
    """Returns the points, the ground plane and the numbered cameras of `observation`, rendered from `camera`."""
    if observation.points is None:
        panel = Image.new("RGB", (OVERVIEW_IMAGE_SIZE, OVERVIEW_IMAGE_SIZE), "white")
    else:
        panel = Image.fromarray(render_points(observation.points, camera, OVERVIEW_IMAGE_SIZE))
    draw = ImageDraw.Draw(panel)

    def project_polyline(points: Points) -> list[float]:
        return np.asarray(project_points(camera, points)[0]).ravel().tolist()

    ground = observation.ground
    if ground is not None:
        tangent, bitangent = np.linalg.svd(ground[None, :3])[2][1:]
        angles = np.linspace(0, 2 * np.pi, 49)[:, None]
        circle_points = np.cos(angles) * tangent + np.sin(angles) * bitangent - ground[3] * ground[:3]
        draw.line(project_polyline(circle_points), GROUND_COLOR, 3)
    if observation.cameras is not None:
        for view_number, center in enumerate(observation.cameras.centers, 1):
            marker_position = center / np.linalg.norm(center) * CAMERA_MARKER_DISTANCE
            polyline = project_polyline(np.array([marker_position, 0.8 * marker_position]))
            marker_pixel = (polyline[0], polyline[1])
            draw.line(polyline, CAMERA_COLOR, 3)
            draw.circle(marker_pixel, 16, CAMERA_COLOR)
            draw.text(marker_pixel, str(view_number), "white", ImageFont.load_default(22), "mm")
    return panel
