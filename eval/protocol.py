"""The paper's test observations (section 4.1.3 and appendix C.1): TRELLIS rig views, 3D occluders and depth."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from axolotl_jax.errors import InputError
from axolotl_jax.eval.dense_clouds import DenseCloudConfig
from axolotl_jax.geometry.cameras import Cameras, look_at, sample_trellis_cameras
from axolotl_jax.geometry.occluders import OCCLUDER_SCALE_RANGE, sample_occluders
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.observation import OBJECT, Observation
from axolotl_jax.observation.noise import CameraNoise, perturb_cameras, sample_depth_errors, sparsify_points
from axolotl_jax.rendering import render_mesh
from axolotl_jax.schema import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, check_ranges

RIG_VIEW_COUNT = 150
DEFAULT_OCCLUDER_COUNT = 3
# The surface samples relative to which occluders are positioned.
SURFACE_SAMPLE_COUNT = 100_000
MAX_RENDER_ATTEMPTS = 10


@dataclass(frozen=True)
class Scenario:
    """One test condition: how each object is observed, and how the observation is corrupted."""

    views: PositiveInt = 1
    """The number of views, sampled without replacement from the 150 cameras of the TRELLIS rig."""
    occluders: NonNegativeInt = DEFAULT_OCCLUDER_COUNT
    """The number of 3D occluders."""
    occluder_scales: tuple[PositiveFloat, PositiveFloat] = OCCLUDER_SCALE_RANGE
    """The minimum and maximum scale of an occluder."""
    true_frame: bool = True
    """Whether the model frame is given. If not, camera targets and distances are randomized so as not to reveal it."""

    predicted_depth: bool = False
    """Whether predicted depth, aligned to the rendered depth in scale and shift, replaces the rendered depth."""
    depth_noise: Fraction = 0.0
    """The standard deviation of the depth noise, as a fraction of the object's longest side."""
    outlier_share: Fraction = 0.0
    """The fraction of depth pixels that are outliers."""
    most_points: NonNegativeInt = 0
    """The maximum number of observed points; 0 retains one point for each object pixel."""
    camera_noise: CameraNoise = CameraNoise()
    """The perturbation of the cameras. The points are still back-projected with the true cameras."""
    given: Literal["everything", "points", "images"] = "everything"
    """The input modalities that a method receives."""

    section: str = ""
    """The heading of the table section that lists this scenario."""
    column: str = ""
    """The heading of this scenario's table column; empty means the scenario's name."""
    position: int = 0
    """The sort key among the scenarios, which a `ConfigDict` would otherwise sort by name."""

    cloud: DenseCloudConfig | None = None
    """A dense point cloud that replaces the views as the input. Of the fields above, `true_frame` applies to it."""

    @property
    def case_fields(self) -> dict[str, Any]:
        """The fields as a dictionary, with those that affect only the table layout reset to their defaults."""
        return asdict(replace(self, section="", column="", position=0))

    def __post_init__(self) -> None:
        if self.views > RIG_VIEW_COUNT:
            raise ValueError(f"views must be at most {RIG_VIEW_COUNT}, the size of the camera rig, got {self.views}")
        check_ranges(self, "occluder_scales")
        has_depth_errors = self.predicted_depth or self.depth_noise or self.outlier_share
        has_corruption = has_depth_errors or self.most_points or self.camera_noise != CameraNoise()
        if self.cloud and (has_corruption or self.given == "images"):
            raise ValueError(
                "cloud replaces the views, so it conflicts with predicted_depth, depth_noise, outlier_share, "
                "most_points, camera_noise and given='images'"
            )


def render_observation(
    rng: np.random.Generator, mesh: TexturedMesh, scenario: Scenario, image_size: int
) -> tuple[Observation, float]:
    """Renders `mesh`, which is in its model frame, with the cameras and occluders of `scenario`.

    Returns:
        `(observation, hidden_fraction)`: the noise-free observation, with `image_size` pixels per side, and the
        fraction of the object's pixels that are occluded.
    """
    surface_points = sample_surface(rng, mesh.triangles, SURFACE_SAMPLE_COUNT).points
    # Occluders beyond the default count are sampled one at a time, so that a set of five includes the set of three.
    extra_occluder_count = max(scenario.occluders - DEFAULT_OCCLUDER_COUNT, 0)
    occluder_group_sizes = [min(scenario.occluders, DEFAULT_OCCLUDER_COUNT)] + [1] * extra_occluder_count
    for _ in range(MAX_RENDER_ATTEMPTS):
        cameras = sample_cameras(rng, scenario, image_size)
        renders = render_mesh(mesh, cameras, image_size)
        occlusion_mask = np.zeros(renders.depths.shape, bool)
        for group_size in occluder_group_sizes:
            occluders = sample_occluders(rng, surface_points, group_size, scenario.occluder_scales)
            occlusion_mask |= occluders.compute_occlusion_mask(cameras, renders.depths)
        observation = Observation.from_renders(renders, cameras, occlusion_mask)
        if observation.point_count:
            return observation, float(occlusion_mask[renders.depths > 0].mean())
    raise InputError(f"no pixel of the mesh was visible in {MAX_RENDER_ATTEMPTS} samples of cameras and occluders")


def degrade_observation(rng: np.random.Generator, observation: Observation, scenario: Scenario) -> Observation:
    """Returns a method's input: `observation`, which must have depth, with the noise and modalities of `scenario`."""
    assert observation.depths is not None and observation.cameras is not None
    depths = observation.depths
    cameras = observation.cameras
    if scenario.depth_noise or scenario.outlier_share:
        depth_errors = sample_depth_errors(rng, depths.shape, scenario.depth_noise, scenario.outlier_share)
        observation = observation.replace_depths((depths + depth_errors).clip(0) * (depths > 0))
    if scenario.most_points:
        observation = sparsify_points(observation, scenario.most_points)
    if scenario.camera_noise != CameraNoise():
        # The depth maps are dropped: with perturbed cameras they would no longer back-project to the points.
        observation = replace(observation, cameras=perturb_cameras(rng, cameras, scenario.camera_noise), depths=None)
    if scenario.given == "points":
        return Observation(points=observation.points)
    if scenario.given == "images":
        return replace(observation, depths=None, points=None)
    return observation


def rank_views(observation: Observation) -> list[int]:
    """Returns the view indices of `observation`, best first by Equation 6 (appendix C.2).

    Its score F_c · (1 − F_m) equals the fraction of an image's pixels in which the object is visible.
    """
    if observation.labels is None:
        return []
    object_pixel_counts = (observation.labels == OBJECT).sum((1, 2))
    return np.argsort(-object_pixel_counts, kind="stable").tolist()


def sample_cameras(rng: np.random.Generator, scenario: Scenario, image_size: int) -> Cameras:
    """Returns `scenario.views` rig cameras, with random distances and targets unless `scenario.true_frame` is set."""
    rig = sample_trellis_cameras(rng, RIG_VIEW_COUNT, image_size)
    cameras = rig[rng.choice(RIG_VIEW_COUNT, scenario.views, replace=False)]
    if scenario.true_frame:
        return cameras
    centers = np.asarray(cameras.centers) * rng.uniform(1.0, 1.4, (scenario.views, 1))
    targets = rng.uniform(-0.25, 0.25, 3) + rng.uniform(-0.1, 0.1, centers.shape)
    return Cameras(cameras.intrinsics, look_at(centers, targets, image_size).poses)
