"""Measures `pick` and `box` on seeded tabletop scenes, seen through a model of a stereo depth sensor.

python -m benchmarks.picking FIRST_SEED SCENE_COUNT [MESH_DIRECTORY]

With MESH_DIRECTORY, half of the objects are meshes from it. The others are boxes, bars, cans, balls, dishes and bowls.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np
import trimesh
from jaxtyping import Bool, Float, Int
from scipy.spatial.transform import Rotation

import axolotl_jax as ax
from axolotl_jax.geometry import Cameras
from axolotl_jax.io.capture import View, label_pixels
from axolotl_jax.io.mesh_reader import get_triangles
from axolotl_jax.mesh.components import label_connected_components
from axolotl_jax.observation import OBJECT
from axolotl_jax.rendering.rasterizer import rasterize_triangles
from axolotl_jax.scene import Scene

type Triangles = Float[np.ndarray, "faces 3 3"]
type Outcome = Literal["object", "refused", "too much", "too little"]

# Lengths are in meters, and the table is the plane z = 0.
IMAGE_SHAPE = (480, 640)
INTRINSICS = np.array([610.0, 610, 320, 240])
OBJECT_COUNT = 4
MIN_GAP = 0.03
BOX_MARGIN = 0.025
# A selection is the object if enough of its points are near the object's bounding box, and it covers enough of the
# object's measured pixels, not counting those near its outline.
MAX_POINT_ERROR = 0.02
MIN_PRECISION = 0.98
MIN_RECALL = 0.7
OUTLINE_WIDTH = 4
MIN_VISIBLE_PIXEL_COUNT = 400


class TabletopScene(NamedTuple):
    """An RGB-D capture, the object index of each pixel (-1 for the background), and each object's bounding box."""

    capture: ax.Capture
    object_indices: Int[np.ndarray, "height width"]
    object_bounds: Float[np.ndarray, "objects 2 3"]

    def get_interior_mask(self, object_index: int) -> Bool[np.ndarray, "height width"]:
        """Returns the measured pixels of an object that are not near its outline."""
        kernel = np.ones((2 * OUTLINE_WIDTH + 1,) * 2, np.uint8)
        interior_mask = cv2.erode((self.object_indices == object_index).view(np.uint8), kernel) > 0
        return interior_mask & np.greater(self.capture.views[0].load().background_depth, 0)


def make_primitive(rng: np.random.Generator) -> Triangles:
    """Returns a random box, low bar, can, ball, dish or bowl."""
    radius = rng.uniform(0.05, 0.08)
    wall = 0.005
    match rng.integers(6):
        case 0:
            return trimesh.creation.box(rng.uniform(0.04, 0.15, 3)).triangles
        case 1:
            return trimesh.creation.box(rng.uniform([0.08, 0.03, 0.015], [0.16, 0.06, 0.025])).triangles
        case 2:
            return trimesh.creation.cylinder(radius / 2, rng.uniform(0.06, 0.2)).triangles
        case 3:
            return trimesh.creation.icosphere(2, radius * 0.6).triangles
        case 4:
            base_radius = radius
        case _:
            base_radius = radius / 2
    height = rng.uniform(0.03, 0.07)
    profile = [
        [0, 0],
        [base_radius, 0],
        [radius, height],
        [radius - wall, height],
        [base_radius - wall, wall],
        [0, wall],
    ]
    return trimesh.creation.revolve(np.array(profile)).triangles


def read_largest_component(path: Path) -> Triangles:
    """Returns the largest connected component of a +Y up mesh, +Z up. Some scans are sets of separate objects."""
    triangles = get_triangles(path)[..., [2, 0, 1]]
    _, vertex_indices = np.unique(triangles.reshape(-1, 3), axis=0, return_inverse=True)
    labels = label_connected_components(vertex_indices.reshape(-1, 3))
    return triangles[labels == np.bincount(labels).argmax()]


def arrange_objects(rng: np.random.Generator, mesh_paths: Sequence[Path]) -> list[Triangles]:
    """Returns up to `OBJECT_COUNT` objects on the table, whose bounding boxes are at least `MIN_GAP` apart."""
    objects: list[Triangles] = []
    for _ in range(OBJECT_COUNT):
        if mesh_paths and rng.random() < 0.5:
            triangles = read_largest_component(mesh_paths[rng.integers(len(mesh_paths))])
            triangles = triangles * rng.uniform(0.1, 0.2) / np.ptp(triangles, axis=(0, 1)).max()
        else:
            triangles = make_primitive(rng)
        triangles = triangles @ Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)).as_matrix()
        low, high = _compute_bounds(triangles)
        for x, y in rng.uniform(-0.16, 0.16, (30, 2)):
            offset = np.array([x, y, 0]) - [*(low + high)[:2] / 2, low[2]]
            other_bounds = np.reshape([_compute_bounds(other) for other in objects], (-1, 2, 3))
            gaps = np.maximum(other_bounds[:, 0] - high - offset, low + offset - other_bounds[:, 1]).max(1)
            if (gaps >= MIN_GAP).all():
                objects.append(triangles + offset)
                break
    return objects


def simulate_sensor(
    rng: np.random.Generator, depth: Float[np.ndarray, "height width"]
) -> Float[np.ndarray, "height width"]:
    """Returns the exact `depth` with smeared outlines, waves, warp, noise, holes and quantization to millimeters."""

    def sample_smooth_noise(sigma: float) -> Float[np.ndarray, "height width"]:
        coarse_noise = rng.normal(size=np.ceil(np.divide(IMAGE_SHAPE, 2 * sigma)).astype(int) + 2)
        noise = cv2.resize(coarse_noise, IMAGE_SHAPE[::-1], interpolation=cv2.INTER_CUBIC)
        return (noise - noise.mean()) / noise.std()

    smeared_depth = 1 / cv2.GaussianBlur(1 / depth, (0, 0), rng.uniform(0.3, 3.5))
    errors = (
        rng.uniform(0.0005, 0.0025) * sample_smooth_noise(rng.uniform(5, 25))
        + rng.uniform(0, 0.002) * sample_smooth_noise(150)
        + rng.uniform(0, 0.001) * sample_smooth_noise(1)
    )
    # The error of triangulation grows with the square of the distance. The figures above are for 0.7 m.
    measured_depth = (smeared_depth + errors * (depth / 0.7) ** 2).round(3)
    hole_mask = sample_smooth_noise(4) > rng.uniform(1.2, 4)
    if rng.random() < 0.5:
        # A second camera 5 cm to the right does not see a band to the left of each object.
        columns = np.arange(IMAGE_SHAPE[1]) - INTRINSICS[0] * 0.05 / depth
        hole_mask |= columns > np.minimum.accumulate(columns[:, ::-1], axis=1)[:, ::-1] + 1
    return (measured_depth * ~hole_mask).astype(np.float32)


def make_tabletop_scene(seed: int, mesh_paths: Sequence[Path] = ()) -> TabletopScene:
    """Returns objects on a table, on a floor and sometimes before a wall, seen from 0.5 to 0.9 m at 25° to 85°."""
    rng = np.random.default_rng(seed)
    objects = arrange_objects(rng, mesh_paths)
    wall_distance = 0.3 if rng.random() < 0.3 else 3
    elevation = rng.uniform(25, 85)
    roll = rng.uniform(-180, 180) if elevation > 60 else rng.normal(0, 4)
    return render_tabletop(rng, objects, elevation, roll, wall_distance)


def render_tabletop(
    rng: np.random.Generator, objects: Sequence[Triangles], elevation: float, roll: float = 0, wall_distance: float = 3
) -> TabletopScene:
    """Returns a noisy capture of `objects` on the table. `elevation` and `roll` are the camera's, in degrees."""
    background_bounds = (
        [[-0.6, -0.45, -0.03], [0.6, 0.45, 0]],
        [[-9, -9, -0.8], [9, 9, -0.75]],
        [[-9, wall_distance, -1], [9, 4, 5]],
    )
    background = np.concatenate([trimesh.creation.box(bounds=bounds).triangles for bounds in background_bounds])

    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("ZXZ", [rng.uniform(-30, 30), -90 - elevation, roll], degrees=True).as_matrix()
    pose[:3, 3] = [0, 0, 0.04] - rng.uniform(0.5, 0.9) * pose[:3, 2]
    cameras = Cameras(INTRINSICS[None], pose[None])
    ((depth, face_indices),) = rasterize_triangles(np.concatenate([*objects, background]), cameras, *IMAGE_SHAPE)
    face_objects = np.repeat([*range(len(objects)), -1], [*map(len, objects), len(background)])

    images = label_pixels(
        np.zeros((*IMAGE_SHAPE, 3), np.uint8), None, simulate_sensor(rng, np.where(depth > 0, depth, 9))
    )
    capture = ax.Capture([View("frame", cameras[0], lambda: images)])
    return TabletopScene(capture, face_objects[face_indices], np.array([_compute_bounds(item) for item in objects]))


def sample_selections(tabletop: TabletopScene, seed: int) -> list[tuple[int, dict[str, ax.Capture]]]:
    """Returns each visible object's index, and captures that select it by a random pixel and by a loose box."""
    rng = np.random.default_rng(seed)
    selections = []
    for object_index, bounds in enumerate(tabletop.object_bounds):
        pixels = np.argwhere(tabletop.get_interior_mask(object_index))
        if len(pixels) >= MIN_VISIBLE_PIXEL_COUNT:
            captures = {
                "pick": replace(tabletop.capture, pick=rng.choice(pixels)[::-1]),
                "box": replace(tabletop.capture, box=bounds + BOX_MARGIN * np.array([[-1], [1]])),
            }
            selections.append((object_index, captures))
    return selections


def grade_selection(tabletop: TabletopScene, object_index: int, capture: ax.Capture) -> Outcome:
    """Returns whether `capture` selects the object at `object_index`, is refused, or selects too much or too little."""
    try:
        scene = Scene.from_capture(capture, 1)
    except ax.InputError:
        return "refused"
    assert scene.points is not None
    low, high = tabletop.object_bounds[object_index]
    if ((scene.points > low - MAX_POINT_ERROR) & (scene.points < high + MAX_POINT_ERROR)).all(1).mean() < MIN_PRECISION:
        return "too much"
    recall = (scene.views[0].images.labels[tabletop.get_interior_mask(object_index)] == OBJECT).mean()
    return "object" if recall >= MIN_RECALL else "too little"


def _compute_bounds(triangles: Triangles) -> Float[np.ndarray, "2 3"]:
    return np.array([triangles.min((0, 1)), triangles.max((0, 1))])


def main(first_seed: str, scene_count: str, mesh_directory: str | None = None) -> None:
    """Prints the count of each outcome for `pick` and for `box`."""
    mesh_paths = sorted(Path(mesh_directory).rglob("*.glb")) if mesh_directory else []
    outcomes: dict[str, Counter[Outcome]] = {"pick": Counter(), "box": Counter()}
    for seed in range(int(first_seed), int(first_seed) + int(scene_count)):
        tabletop = make_tabletop_scene(seed, mesh_paths)
        for object_index, captures in sample_selections(tabletop, seed):
            for name, capture in captures.items():
                outcomes[name][grade_selection(tabletop, object_index, capture)] += 1
    for name, counts in outcomes.items():
        print(f"{name}: " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    main(*sys.argv[1:])
