"""Renders five objects on a table, and turns that capture into a MuJoCo scene with `complete` and `physics`.

python -m benchmarks.table_scene meshes/ OUTPUT_DIRECTORY [SEED]

Prints each object's F-score and motion in the simulation, and the largest overlap between two bodies.
"""

import itertools
import json
import sys
from pathlib import Path

import manifold3d
import mujoco
import numpy as np
import trimesh
from PIL import Image
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from axolotl_jax.cli import main as run_cli
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.geometry.point_metrics import score_points
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.scene_file import read_scene_objects
from axolotl_jax.mesh.decimation import to_manifold
from axolotl_jax.mesh.sampling import sample_surface_points
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh
from axolotl_jax.rendering.rasterizer import rasterize_triangles
from benchmarks.standing import simulate_scene

OBJECT_COUNT = 5
# Lengths are in meters.
OBJECT_SIZE_RANGE = (0.12, 0.2)
OBJECT_GAP = 0.003
PLACEMENT_STEP = 0.002
CAMERA_DISTANCE = 0.8
FOCAL_LENGTH_PIXELS = 720
IMAGE_SIZE = 512
# All cameras are on one side, so the objects occlude each other and their backs are unobserved.
CAMERA_AZIMUTH_DEGREES = (-40, 0, 40)
CAMERA_ELEVATION_DEGREES = 35
TABLE_COLOR = (0.7, 0.6, 0.45)
SCORED_POINT_COUNT = 20_000


def place_objects(rng: np.random.Generator, mesh_paths: list[Path]) -> list[TexturedMesh]:
    """Returns the meshes on the plane y = 0, each moved outward until its footprint clears the previous ones."""
    meshes = []
    footprints = manifold3d.CrossSection()
    for index, mesh_path in enumerate(mesh_paths):
        mesh, _ = read_mesh(mesh_path).normalize_to_model_frame()
        rotation = Rotation.from_euler("y", rng.uniform(0, 2 * np.pi)).as_matrix()
        base_center = np.array([0, mesh.triangles[..., 1].min(), 0])
        mesh = mesh.transform_to_frame(Frame(base_center, rng.uniform(*OBJECT_SIZE_RANGE) / 2, rotation))
        floor_points = mesh.triangles.reshape(-1, 3)[:, [0, 2]]
        footprint = manifold3d.CrossSection([floor_points[ConvexHull(floor_points).vertices]])
        azimuth = 2 * np.pi * index / (len(mesh_paths) - 1) + np.pi / 4
        direction = np.array([np.cos(azimuth), np.sin(azimuth)])
        offset = np.zeros(2)
        while not (footprint.translate(tuple(offset)) ^ footprints).is_empty():
            offset += PLACEMENT_STEP * direction
        offset += OBJECT_GAP * direction
        footprints += footprint.translate(tuple(offset))
        meshes.append(mesh.transform_to_frame(Frame(-np.insert(offset, 1, 0))))
    return meshes


def write_table_capture(directory: Path, meshes: list[TexturedMesh]) -> None:
    """Writes a nerfstudio capture of `meshes` on a table, with depth in millimeters and label images."""
    table = trimesh.creation.box(bounds=[[-0.6, -0.02, -0.6], [0.6, 0, 0.6]]).subdivide().subdivide()
    parts = [TexturedMesh.from_triangles(table.triangles, TABLE_COLOR), *meshes]
    scene = TexturedMesh.concatenate(parts)
    # The last entry is that of face index -1, the background.
    face_labels = np.append(np.repeat(np.arange(len(parts)), [len(part.triangles) for part in parts]), 0)
    angles = [(azimuth, -CAMERA_ELEVATION_DEGREES) for azimuth in CAMERA_AZIMUTH_DEGREES]
    centers = Rotation.from_euler("YX", angles, degrees=True).apply([0, 0, CAMERA_DISTANCE])
    intrinsics = np.array([FOCAL_LENGTH_PIXELS, FOCAL_LENGTH_PIXELS, IMAGE_SIZE / 2, IMAGE_SIZE / 2], np.float32)
    poses = look_at(centers, np.array([[0, 0.04, 0]]), IMAGE_SIZE).poses
    cameras = Cameras(np.tile(intrinsics, (len(poses), 1)), poses)
    images = render_mesh(scene, cameras, IMAGE_SIZE).images
    frames = []
    for index, (depth, face_indices) in enumerate(rasterize_triangles(scene.triangles, cameras, *images.shape[1:3])):
        files = {
            "images": images[index],
            "depth": np.round(1000 * depth).astype(np.uint16),
            "labels": face_labels[face_indices].astype(np.uint8),
        }
        for name, pixels in files.items():
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / name / f"{index}.png")
        frames.append(
            {
                "file_path": f"images/{index}.png",
                "depth_file_path": f"depth/{index}.png",
                "transform_matrix": (poses[index] * [1, -1, -1, 1]).tolist(),
            }
        )
    camera_fields = dict(zip(("fl_x", "fl_y", "cx", "cy"), intrinsics.tolist(), strict=True))
    transforms = {**camera_fields, "w": IMAGE_SIZE, "h": IMAGE_SIZE, "frames": frames}
    (directory / "transforms.json").write_text(json.dumps(transforms))


def compute_max_overlap(physics_directory: Path, positions: dict[str, np.ndarray], file_pattern: str) -> float:
    """Returns the largest intersection of two bodies' meshes of `file_pattern`, relative to the smaller's volume."""
    solids = []
    for name, position in positions.items():
        meshes = [trimesh.load_mesh(path, process=False) for path in (physics_directory / name).glob(file_pattern)]
        parts = [to_manifold(mesh.vertices + position, mesh.faces) for mesh in meshes]
        solids.append(manifold3d.Manifold.batch_boolean(parts, manifold3d.OpType.Add))
    pairs = itertools.combinations(solids, 2)
    return max((first ^ second).volume() / min(first.volume(), second.volume()) for first, second in pairs)


def main(mesh_directory: Path, output_directory: Path, seed: int = 0) -> None:
    """Runs the benchmark on `OBJECT_COUNT` meshes of `mesh_directory`, which `seed` selects and places."""
    rng = np.random.default_rng(seed)
    mesh_paths = list(rng.choice(sorted(mesh_directory.glob("*.glb")), OBJECT_COUNT, replace=False))
    true_meshes = place_objects(rng, mesh_paths)
    capture = output_directory / "capture"
    scene_path = output_directory / "table.glb"
    physics_directory = output_directory / "physics"
    write_table_capture(capture, true_meshes)
    complete_options = ["--mask", capture / "labels", "--instance", "all", "--picture", output_directory / "table.png"]
    commands = [
        ["complete", capture, *complete_options, "-o", scene_path],
        ["physics", scene_path, "-o", physics_directory],
    ]
    for command in commands:
        if run_cli(list(map(str, command))):
            sys.exit(1)

    meshes = read_scene_objects(scene_path)
    model = mujoco.MjModel.from_xml_path(str(physics_directory / "scene.xml"))
    positions = {model.body(index).name: model.body(index).pos for index in range(1, model.nbody)}
    tilts, displacements = simulate_scene(physics_directory / "scene.xml")
    print("\n| Object | F-score | Tilt | Displacement |\n|---|--:|--:|--:|")
    for name, tilt, displacement in zip(positions, tilts, displacements, strict=True):
        index = int(name.removeprefix("instance_")) - 1
        _, frame = true_meshes[index].normalize_to_model_frame()
        points, true_points = (
            sample_surface_points(rng, frame.to_model(mesh.triangles), SCORED_POINT_COUNT)
            for mesh in (meshes[name], true_meshes[index])
        )
        f_score = score_points(points, true_points, icp=False)["f_score"]
        print(f"| {mesh_paths[index].stem} | {f_score:.3f} | {tilt:.1f}° | {1000 * displacement:.1f} mm |")
    print()
    for description, file_pattern in (("visual meshes", "visual.obj"), ("collision hulls", "part_*.obj")):
        overlap = compute_max_overlap(physics_directory, positions, file_pattern)
        print(f"Largest overlap of the {description}: {overlap:.3%} of the smaller body's volume")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
