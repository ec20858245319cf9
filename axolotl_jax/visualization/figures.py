"""Figures that show meshes, point clouds and input views side by side, and the colors that they use."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw, ImageOps
from trimesh.visual import ColorVisuals

from axolotl_jax.arrays import Points, tile_rows
from axolotl_jax.geometry.cameras import TRELLIS_CAMERA_DISTANCE, Cameras, look_at, project_points
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import Observation
from axolotl_jax.observation.downsampling import downsample_points
from axolotl_jax.rendering import render_mesh
from axolotl_jax.visualization.layout import BORDER_COLOR, Panel, make_image_grid

# A mesh, a point cloud, a stack of images, or None for an empty column.
type FigureColumn = TexturedMesh | Points | UInt8[np.ndarray, "views height width 3"] | None

SUPERSAMPLING_FACTOR = 2
DEFAULT_VIEW_DIRECTION = (0.6, 0.4, 0.7)
# A view counts as edge-on if it shows less than this fraction of the object's largest projected area.
MIN_VISIBLE_AREA_FRACTION = 0.35
MAX_RENDERED_POINT_COUNT = 8192
RESULT_COLOR = (0.45, 0.68, 0.95)
NEAR_POINT_COLOR = np.array([250, 170, 60])
FAR_POINT_COLOR = np.array([150, 50, 20])
LOW_SPREAD_COLOR = np.array([200, 200, 200])
HIGH_SPREAD_COLOR = np.array([220, 40, 30])
# The spread, in the model frame, at which the color saturates.
MAX_COLORED_SPREAD = 0.05


def render_figure(
    columns: Mapping[str, FigureColumn],
    framed_points: Float[np.ndarray, "*points 3"],
    view_direction: Float[np.ndarray, "3"] | tuple[float, float, float] = DEFAULT_VIEW_DIRECTION,
    panel_size: int = 256,
) -> Image.Image:
    """Returns a figure with one titled column per entry of `columns`, each rendered from two opposite sides.

    Args:
        columns: The content of each column by title, in the model frame.
        framed_points: The cameras are zoomed to fit these points.
        view_direction: The direction from the origin to the top row's camera. The bottom row's is behind the object.
        panel_size: The width of a column, in pixels.
    """
    image_size = panel_size * SUPERSAMPLING_FACTOR
    x, y, z = np.multiply(view_direction, TRELLIS_CAMERA_DISTANCE / np.linalg.norm(view_direction))
    back_position = _avoid_edge_on_view(np.array([-x, abs(y), -z]), framed_points.reshape(-1, 3))
    cameras = look_at(np.array([[x, y, z], back_position]), np.zeros((1, 3)), image_size)
    cameras = _zoom_to_fit(cameras, framed_points, image_size)
    panels = [
        Panel(title, None if column is None else Image.fromarray(_render_column(column, cameras, image_size)))
        for title, column in columns.items()
    ]
    figure = make_image_grid([panels], (image_size, 2 * image_size), title_height=image_size // 8)
    return figure.reduce(SUPERSAMPLING_FACTOR)


def render_result_figure(
    observation: Observation, result: TexturedMesh, before: TexturedMesh | None = None
) -> Image.Image:
    """Returns a figure of `observation` and of `result`, untextured and in color. `before` is an edit's input mesh."""
    columns: dict[str, FigureColumn] = {
        "Before": before,
        "Views": observation.images,
        "Points": observation.points,
        "Shape": TexturedMesh.from_triangles(result.triangles, RESULT_COLOR),
        "Color": None if result.is_untextured else result,
    }
    columns = {title: column for title, column in columns.items() if column is not None}
    cameras = observation.cameras
    view_direction = DEFAULT_VIEW_DIRECTION if cameras is None else np.asarray(cameras.centers[0])
    framed_points = np.concatenate([mesh.triangles[:, 0] for mesh in (result, before) if mesh is not None])
    return render_figure(columns, framed_points, view_direction)


def render_comparison_figure(
    observation: Observation,
    result: Float[np.ndarray, "faces 3 3"] | Points | None,
    ground_truth: TexturedMesh,
    panel_size: int = 256,
) -> Image.Image:
    """Returns a figure of the views and points of `observation`, of `result` and of `ground_truth`.

    All are in the model frame. `observation` must have cameras: the top row is rendered from the first one's direction.
    """
    assert observation.cameras is not None
    result_column: FigureColumn = result
    if result is not None and result.ndim != 2:
        result_column = TexturedMesh.from_triangles(result, RESULT_COLOR)
    columns = {
        "Views": observation.images,
        "Observed points": observation.points,
        "Completion": result_column,
        "Truth": ground_truth,
    }
    return render_figure(columns, ground_truth.triangles, np.asarray(observation.cameras.centers[0]), panel_size)


def render_points(points: Points, camera: Cameras, image_size: int) -> UInt8[np.ndarray, "size size 3"]:
    """Returns an image of `points` on white, darker with depth.

    The shading assumes that `camera` is at `TRELLIS_CAMERA_DISTANCE` from the origin.
    """
    points = downsample_points(points, MAX_RENDERED_POINT_COUNT)
    padded_pixels, padded_depths = project_points(camera, tile_rows(points, MAX_RENDERED_POINT_COUNT))
    pixels = np.asarray(padded_pixels)[: len(points)]
    depths = np.asarray(padded_depths)[: len(points)]
    relative_depths = np.clip((depths - TRELLIS_CAMERA_DISTANCE + 1) / 2, 0, 1)[:, None]
    colors = (NEAR_POINT_COLOR * (1 - relative_depths) + FAR_POINT_COLOR * relative_depths).astype(int)
    image = Image.new("RGB", (image_size, image_size), "white")
    draw = ImageDraw.Draw(image)
    for index in np.argsort(-depths):
        draw.circle(pixels[index].tolist(), image_size / 300, tuple(colors[index].tolist()))
    return np.asarray(image)


def make_spread_colors(spread: Float[np.ndarray, " vertices"]) -> ColorVisuals:
    """Returns vertex colors from gray to red for `spread`, the distance between seeds' meshes in the model frame."""
    weights = np.minimum(spread / MAX_COLORED_SPREAD, 1)[:, None]
    colors = LOW_SPREAD_COLOR + weights * (HIGH_SPREAD_COLOR - LOW_SPREAD_COLOR)
    return ColorVisuals(vertex_colors=colors.astype(np.uint8))


def _render_column(
    column: TexturedMesh | Points | UInt8[np.ndarray, "views height width 3"], cameras: Cameras, image_size: int
) -> UInt8[np.ndarray, "twice_size size 3"]:
    """Returns a mesh or point cloud rendered from two `cameras`, one above the other, or a grid of images."""
    if isinstance(column, TexturedMesh):
        return render_mesh(column, cameras, image_size).images.reshape(2 * image_size, image_size, 3)
    if column.ndim == 2:
        return np.vstack([render_points(column, cameras[index], image_size) for index in (0, 1)])
    return _tile_images(column, image_size)


def _avoid_edge_on_view(camera_position: Float[np.ndarray, "3"], points: Points) -> Float[np.ndarray, "3"]:
    """Returns `camera_position`, rotated toward the widest side of `points` if it sees them edge-on or end-on."""
    distance = np.linalg.norm(camera_position)
    direction = camera_position / distance
    variances, axes = np.linalg.eigh(np.cov(np.transpose(points), bias=True))
    # The squared area of the covariance ellipsoid, seen along each principal axis. The first is the largest.
    squared_areas = np.roll(variances, 1) * np.roll(variances, 2)
    if (direction @ axes) ** 2 @ squared_areas >= MIN_VISIBLE_AREA_FRACTION**2 * squared_areas[0]:
        return camera_position
    normal = axes[:, 0]
    # A horizontal object is shown from above, and any other from the camera's side.
    is_flipped = normal[1] < 0 if abs(normal[1]) > 0.5 else normal @ direction < 0
    direction = direction + (-normal if is_flipped else normal)
    return distance * direction / np.linalg.norm(direction)


def _zoom_to_fit(cameras: Cameras, points: Float[np.ndarray, "*points 3"], image_size: int) -> Cameras:
    """Returns `cameras` with one shared focal length, at which `points` fill 88% of the image."""
    camera_points = cameras.world_to_camera(points.reshape(-1, 3))
    focal_length = 0.44 * image_size / abs(camera_points[..., :2] / camera_points[..., 2:]).max()
    intrinsics = np.array([focal_length, focal_length, image_size / 2, image_size / 2], np.float32)
    return Cameras(np.tile(intrinsics, (len(cameras), 1)), cameras.poses)


def _tile_images(
    images: UInt8[np.ndarray, "views height width 3"], width: int
) -> UInt8[np.ndarray, "twice_width width 3"]:
    """Returns `images` in a vertically centered grid of one or two columns, `width` pixels wide in total."""
    column_count = 1 if len(images) <= 2 else 2
    row_count = -(-len(images) // column_count)
    tile_size = width // column_count
    top = width - row_count * tile_size // 2
    grid = Image.new("RGB", (width, 2 * width), "white")
    for index, image in enumerate(images):
        tile = ImageOps.pad(Image.fromarray(image[..., :3]), (tile_size, tile_size), Image.Resampling.LANCZOS, "white")
        ImageDraw.Draw(tile).rectangle((3, 3, tile_size - 4, tile_size - 4), outline=BORDER_COLOR, width=2)
        row, column = divmod(index, column_count)
        grid.paste(tile, (column * tile_size, top + row * tile_size))
    return np.asarray(grid)
