"""Measures the time and peak memory of `axolotl inspect` on large point clouds and captures, and on a tenth of each.

python -m benchmarks.reading
"""

import json
import tempfile
from pathlib import Path

import laspy
import numpy as np
import trimesh
from PIL import Image

from benchmarks.processes import run_axolotl

MAX_POINT_COUNT = 10_000_000
MAX_VIEW_COUNT = 1000
IMAGE_WIDTH = 1920
IMAGE_HEIGHT = 1080
FOCAL_LENGTH = 1500
CAMERA_DISTANCE = 4


def write_point_cloud(path: Path, point_count: int) -> None:
    """Writes `point_count` points on an ellipsoid, in the format that the suffix of `path` selects."""
    points = np.random.default_rng(0).normal(size=(point_count, 3))
    points *= [1, 2, 3] / np.linalg.norm(points, axis=1, keepdims=True)
    if path.suffix == ".ply":
        trimesh.PointCloud(points).export(path)
    elif path.suffix == ".xyz":
        np.savetxt(path, points, "%.5f")
    else:
        las_data = laspy.create()
        las_data.header.scales = [1e-4] * 3
        las_data.x, las_data.y, las_data.z = points.T
        las_data.write(path)


def write_capture(directory: Path, view_count: int) -> None:
    """Writes `view_count` RGB-D views of a unit sphere. All views are identical, so their files are hard links."""
    directory.mkdir()
    rows, columns = np.indices((IMAGE_HEIGHT, IMAGE_WIDTH)) + 0.5
    # Ray-sphere intersection.
    squared_ray_lengths = 1 + ((columns - IMAGE_WIDTH / 2) ** 2 + (rows - IMAGE_HEIGHT / 2) ** 2) / FOCAL_LENGTH**2
    discriminant = CAMERA_DISTANCE**2 - squared_ray_lengths * (CAMERA_DISTANCE**2 - 1)
    mask = discriminant > 0
    depth = mask * (CAMERA_DISTANCE - np.sqrt(discriminant.clip(0))) / squared_ray_lengths
    image = np.random.default_rng(0).integers(100, 130, (IMAGE_HEIGHT, IMAGE_WIDTH, 3), np.uint8)
    file_names = {"file_path": "image.jpg", "mask_path": "mask.png", "depth_file_path": "depth.png"}
    Image.fromarray(image).save(directory / file_names["file_path"])
    Image.fromarray(mask).save(directory / file_names["mask_path"])
    Image.fromarray((1000 * depth).astype(np.uint16)).save(directory / file_names["depth_file_path"])

    frames = []
    for view_index in range(view_count):
        pose = trimesh.transformations.euler_matrix(-view_index / view_count, view_index, 0)
        pose[:3, 3] = CAMERA_DISTANCE * pose[:3, 2]
        frame = {"transform_matrix": pose.tolist()}
        for key, file_name in file_names.items():
            frame[key] = f"{view_index}_{file_name}"
            (directory / frame[key]).hardlink_to(directory / file_name)
        frames.append(frame)
    document = {"fl_x": FOCAL_LENGTH, "w": IMAGE_WIDTH, "h": IMAGE_HEIGHT, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(document))


def benchmark_inspect(path: Path, label: str) -> None:
    """Runs `axolotl inspect` on `path`, and prints `label` with the wall time and the peak memory."""
    seconds, peak_gigabytes = run_axolotl("inspect", path)
    print(f"{label:28} {seconds:5.1f} s {peak_gigabytes:5.2f} GB", flush=True)


def main() -> None:
    """Prints one line for each input format and size."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        for divisor in (10, 1):
            point_count = MAX_POINT_COUNT // divisor
            for suffix in (".ply", ".las", ".xyz"):
                cloud_path = Path(temporary_directory, f"cloud{suffix}")
                write_point_cloud(cloud_path, point_count)
                benchmark_inspect(cloud_path, f"{point_count:,} points, {suffix}")
            view_count = MAX_VIEW_COUNT // divisor
            capture_directory = Path(temporary_directory, f"capture_{view_count}")
            write_capture(capture_directory, view_count)
            benchmark_inspect(capture_directory, f"{view_count:,} RGB-D views")


if __name__ == "__main__":
    main()
