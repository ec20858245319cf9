"""Exports each mesh as a rigid body, and measures its tilt after three seconds on MuJoCo's floor.

python -m benchmarks.standing meshes/ [MAX_HULL_COUNT]

A mesh rests upright if its exact convex hull has a stable face within 5° of horizontal. Meshes are +Y up.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import mujoco
import numpy as np
import trimesh
from jaxtyping import Float

import axolotl_jax as ax

SIZE_METERS = 0.2
DURATION_SECONDS = 3
MAX_TILT_DEGREES = 5


def simulate_scene(scene_path: Path) -> tuple[Float[np.ndarray, " bodies"], Float[np.ndarray, " bodies"]]:
    """Returns each body's tilt in degrees, and the displacement of its center of mass, after `DURATION_SECONDS`."""
    model = mujoco.MjModel.from_xml_path(str(scene_path))
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    initial_positions = data.xipos[1:].copy()
    mujoco.mj_step(model, data, round(DURATION_SECONDS / model.opt.timestep))
    tilts = np.degrees(np.arccos(data.xmat[1:, 8].clip(-1, 1)))
    return tilts, np.linalg.norm(data.xipos[1:] - initial_positions, axis=1)


def is_resting_upright(mesh: trimesh.Trimesh, center_of_mass: Float[np.ndarray, "3"]) -> bool:
    """Returns whether `center_of_mass` projects into a hull face whose normal is within `MAX_TILT_DEGREES` of -Z."""
    hull = mesh.convex_hull
    triangles = hull.triangles[-hull.face_normals[:, 2] > np.cos(np.radians(MAX_TILT_DEGREES))]
    if not len(triangles):
        return False
    weights = trimesh.triangles.points_to_barycentric(triangles, np.tile(center_of_mass, (len(triangles), 1)))
    return bool((weights >= -1e-9).all(1).any())


def main(mesh_directory: Path, max_hull_count: int = 32) -> None:
    """Prints the tilt of each mesh in `mesh_directory`, and how many of those that rest upright remain standing."""
    upright_tilts = []
    print("| Mesh | Hulls | Rests upright | Tilt |\n|---|--:|---|--:|")
    for mesh_path in sorted(mesh_directory.glob("*.glb")):
        with TemporaryDirectory() as directory:
            body = ax.write_physics(mesh_path, directory, size=SIZE_METERS, parts=max_hull_count)
            (tilt,), _ = simulate_scene(Path(directory, "scene.xml"))
        is_upright = is_resting_upright(body.mesh, body.center_of_mass)
        if is_upright:
            upright_tilts.append(tilt)
        print(f"| {mesh_path.stem} | {len(body.convex_hulls)} | {is_upright} | {tilt:.1f}° |", flush=True)
    standing_count = sum(tilt < MAX_TILT_DEGREES for tilt in upright_tilts)
    print(f"\n{standing_count} of {len(upright_tilts)} meshes that rest upright tilt less than {MAX_TILT_DEGREES}°.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
