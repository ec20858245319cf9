"""Procedural smooth and organic shapes, which low-poly collections lack. Each is an implicit field, positive inside."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.interpolate import PchipInterpolator

from axolotl_jax.geometry.marching_cubes import extract_closed_surface
from axolotl_jax.mesh.textured_mesh import TexturedMesh

type GridCoordinates = Float[np.ndarray, "3 x y z"]
type GridValues = Float[np.ndarray, "x y z"]

GRID_SIZE = 48
GRID_BOUND = 1.15


def sample_procedural_mesh(rng: np.random.Generator, shape_type: str) -> TexturedMesh:
    """Returns a random watertight mesh in the model frame. `shape_type` is a key of `FIELD_SAMPLERS`."""
    grid = np.indices((GRID_SIZE,) * 3, np.float32) * (2 * GRID_BOUND / (GRID_SIZE - 1)) - GRID_BOUND
    values = FIELD_SAMPLERS[shape_type](rng, grid)
    vertices, faces = extract_closed_surface(values, cell_size=1, origin=1, outside_value=-0.05)
    axis_scales = AXIS_SCALE_SAMPLERS[shape_type](rng)
    color = tuple(rng.uniform(0.15, 0.95, 3))
    return TexturedMesh.from_triangles(vertices[faces] * axis_scales, color).normalize_to_model_frame()[0]


def _sample_superquadric(rng: np.random.Generator, grid: GridCoordinates) -> GridValues:
    """Returns a superquadric with optional taper and low-frequency noise: pebbles, fruit, cans and cartons."""
    x, y, z = grid
    radial_exponent, axial_exponent = rng.choice([2, 2, 3, 6, 20], 2)
    taper = 1 - rng.choice([0, rng.uniform(0, 0.3)]) * (y + 1)
    noise = sum(np.cos(np.tensordot(rng.normal(0, 2, 3), grid, 1) + rng.uniform(0, 7)) for _ in range(4))
    radius = (abs(x) ** radial_exponent + abs(z) ** radial_exponent) ** (1 / radial_exponent) / taper
    norm = (radius**axial_exponent + abs(y) ** axial_exponent) ** (1 / axial_exponent)
    return 1 - norm + noise * rng.choice([0, 0, 0.03])


def _sample_solid_of_revolution(rng: np.random.Generator, grid: GridCoordinates) -> GridValues:
    """Returns a bottle, vase, cup or bowl, which may be hollow and may have a handle."""
    x, y, z = grid
    radii = rng.uniform(0.3, 1, 6)
    for index in np.flatnonzero(rng.random(5) < 0.55):
        radii[index + 1] = radii[index]
    is_hollow = rng.random() < 0.35
    if is_hollow:
        radii = np.sort(radii)
    has_handle = rng.random() < 0.2
    radii *= (0.65 if has_handle else 1) / radii.max()
    wall_sdf = PchipInterpolator(np.linspace(-1, 1, 6), radii)(y.clip(-1, 1)) - np.hypot(x, z)
    values = np.minimum(wall_sdf, 1 - abs(y))
    if has_handle:
        handle_distance = np.hypot(np.hypot(x - radii[3], y / 1.5) - 0.35, z)
        values = np.maximum(values, np.minimum(0.08 - handle_distance, 0.05 - wall_sdf))
    if is_hollow:
        wall_thickness = rng.uniform(0.08, 0.13)
        values = np.minimum(values, np.maximum(wall_thickness - wall_sdf, -0.85 - y))
    return values


def _sample_creature(rng: np.random.Generator, grid: GridCoordinates) -> GridValues:
    """Returns the smooth union of a spine and its limbs, which is usually mirror-symmetric in x."""
    is_symmetric = rng.random() < 0.75
    if is_symmetric:
        grid = np.stack([abs(grid[0]), grid[1], grid[2]])
    spine_steps = rng.normal(0, 0.2, (4, 3)) + 0.4 * np.eye(3)[rng.integers(1, 3)]
    spine = np.cumsum(spine_steps, 0) * [0 if is_symmetric else 1, 1, 1]
    spine = (spine - spine.mean(0)).clip(-0.7, 0.7)
    spine_radii = rng.uniform(0.15, 0.42, 4)
    capsules = [
        _compute_capsule_field(grid, spine[index], spine[index + 1], spine_radii[index], spine_radii[index + 1])
        for index in range(3)
    ]
    for root in rng.choice(spine, rng.integers(1, 5)):
        knee = (root + rng.normal([0.3 if is_symmetric else 0, -0.15, 0], 0.25)).clip(-0.95, 0.95)
        foot = (knee + rng.normal([0, -0.2, 0], 0.25)).clip(-0.95, 0.95)
        radius = rng.uniform(0.07, 0.16)
        capsules.append(_compute_capsule_field(grid, root, knee, 1.3 * radius, radius))
        capsules.append(_compute_capsule_field(grid, knee, foot, radius, 0.8 * radius))
    smoothness = rng.uniform(0.02, 0.07)
    return smoothness * np.log(np.exp(np.array(capsules, np.float64) / smoothness).sum(0))


def _sample_tool(rng: np.random.Generator, grid: GridCoordinates) -> GridValues:
    """Returns a shaft with a head or prongs, in the plane y = 0."""
    grip = np.array([-0.9, 0, 0])
    neck = np.array([rng.uniform(0, 0.7), 0, rng.normal(0, 0.1)])
    capsules = [_compute_capsule_field(grid, grip, neck, *rng.uniform(0.07, 0.22, 2))]
    for _ in range(rng.integers(1, 4)):
        tip = np.array([rng.uniform(neck[0], 0.9), 0, rng.normal(0, 0.3)]).clip(-0.85, 0.85)
        capsules.append(_compute_capsule_field(grid, neck, tip, *rng.uniform(0.07, 0.25, 2)))
    return np.max(capsules, 0)


def _compute_capsule_field(
    grid: GridCoordinates,
    start: Float[np.ndarray, "3"],
    end: Float[np.ndarray, "3"],
    start_radius: float,
    end_radius: float,
) -> GridValues:
    """Returns the approximate SDF of a tapered capsule around the segment from `start` to `end`."""
    offsets = np.moveaxis(grid, 0, -1) - start
    axis = end - start
    t = (offsets @ axis / max(axis @ axis, 1e-9)).clip(0, 1)
    distances = np.linalg.norm(offsets - t[..., None] * axis, axis=-1)
    return start_radius + t * (end_radius - start_radius) - distances


def _sample_upright_scales(rng: np.random.Generator) -> Float[np.ndarray, "3"]:
    return np.array([1, 2 ** rng.uniform(-1.6, 1.6), rng.choice([1, 1, rng.uniform(0.3, 1)])])


# The keys appear in file names and in the JSON report of `axolotl widen`.
FIELD_SAMPLERS: dict[str, Callable[[np.random.Generator, GridCoordinates], GridValues]] = {
    "rounded": _sample_superquadric,
    "turned": _sample_solid_of_revolution,
    "creature": _sample_creature,
    "tool": _sample_tool,
}
AXIS_SCALE_SAMPLERS: dict[str, Callable[[np.random.Generator], Float[np.ndarray, "3"]]] = {
    "rounded": _sample_upright_scales,
    "turned": _sample_upright_scales,
    "creature": lambda rng: rng.uniform(0.75, 1.25, 3),
    "tool": lambda rng: np.array([1, rng.uniform(0.3, 1), rng.uniform(0.6, 1)]),
}
