"""The observation regimes of Section 3.2. A new observation is sampled for every training sample."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.corruptions import CorruptionConfig, apply_corruptions
from axolotl_jax.data_pipeline.masks import MaskConfig, sample_mask
from axolotl_jax.data_pipeline.partial_clouds import CloudConfig, sample_partial_cloud
from axolotl_jax.geometry.occluders import Occluders, sample_occluders
from axolotl_jax.geometry.visibility import compute_point_visibility
from axolotl_jax.observation import Observation
from axolotl_jax.plugins import CUSTOM_REGIMES
from axolotl_jax.schema import Degrees, Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, check_ranges

MAX_OCCLUDER_ANCHOR_COUNT = 4096  # of the surface points that `sample_occluders` receives


@dataclass(frozen=True)
class RegimeConfig:
    """The distribution of training observations. The numeric defaults are the paper's."""

    sparse_views: NonNegativeFloat = 1.0
    """The relative weight of sparse views with random masks (Section 3.2.1)."""
    point_dropout: NonNegativeFloat = 1.0
    """The relative weight of point dropout, which removes one end of the object (Section 3.2.2)."""
    editing: NonNegativeFloat = 1.0
    """The relative weight of editing, which removes the points in a box (Section 3.2.3)."""
    occluders: NonNegativeFloat = 0.0
    """The relative weight of the 3D occluders of the evaluation protocol, on which the paper does not train."""
    clouds: NonNegativeFloat = 0.0
    """The relative weight of point clouds with cuts and holes, which have no views. The paper has no such regime."""

    visibility: Literal["points", "depth"] = "points"
    """The visibility test: `points` for Algorithm 1, or `depth` for the exact test against the stored depth."""
    single_view_share: Fraction = 0.5
    """The probability of a single view. Otherwise the view count is uniform from 2 to the model's maximum."""
    single_view_edits: bool = True
    """Whether an editing sample may consist of the edited view only. False in the `paper` config."""
    single_view_occlusion: Fraction = 0.25
    """The probability that the view of a single-view sample has a mask (the paper's p_occl)."""
    multi_view_occlusion: Fraction = 1.0
    """The probability that each view of a multi-view sample has a mask."""
    image_masking: Fraction = 0.5
    """The probability that a mask removes the pixels as well as the points (the paper's p_mask)."""
    masks: MaskConfig = MaskConfig()
    """The distribution of the 2D masks."""
    unobserved_angle: Degrees = 90.0
    """The minimum angle in degrees between any view and the withheld direction."""
    dropout_threshold: tuple[float, float] = (0.3, 0.8)
    """The range of the position beyond which all points are dropped, as a fraction of the object's extent."""
    dropout_fade: PositiveFloat = 0.15
    """The width of the linear ramp of the dropout probability before the threshold, as a fraction of the extent."""
    edit_box_side: tuple[NonNegativeFloat, NonNegativeFloat] = (0.3, 1.0)
    """The range of each edge length of the edit box, in the model frame."""
    most_occluders: NonNegativeInt = 4
    """The maximum number of 3D occluders."""
    points_alone_share: Fraction = 0.0
    """The probability of withholding all views, which leaves only the points."""
    views_alone_share: Fraction = 0.0
    """The probability of withholding the points and the depth of a multi-view sample."""
    faults: CorruptionConfig = CorruptionConfig()
    """The corruptions that simulate the errors of real captures."""
    partial_clouds: CloudConfig = CloudConfig()
    """The distribution of the `clouds` regime."""
    custom: dict[str, NonNegativeFloat] = field(default_factory=dict)
    """The relative weights of registered regimes, by name."""

    def __post_init__(self) -> None:
        check_ranges(self, "dropout_threshold", "edit_box_side")
        if self.custom.keys() & REGIMES.keys():
            raise ValueError(f"custom must not name a built-in regime, got {min(self.custom.keys() & REGIMES.keys())}")
        if not any(self.weights.values()):
            raise ValueError(f"at least one regime needs a weight above 0, got 0 for each of {', '.join(REGIMES)}")

    @property
    def weights(self) -> dict[str, float]:
        """The relative weight of each regime, by name."""
        return {name: getattr(self, name) for name in REGIMES} | dict(sorted(self.custom.items()))


def sample_observation(
    rng: np.random.Generator,
    augmented: AugmentedObject,
    max_view_count: int,
    config: RegimeConfig,
    regime: str | None = None,
) -> Observation:
    """Returns a random partial observation of `augmented`, with at most `max_view_count` views.

    `regime` is a key of `config.weights`, or None to sample one by the weights in `config`.
    """
    weights = np.array(list(config.weights.values()))
    is_single_view = max_view_count == 1 or rng.random() < config.single_view_share
    view_count = 1 if is_single_view else int(rng.integers(2, max_view_count + 1))
    regime = regime or str(rng.choice(list(config.weights), p=weights / weights.sum()))
    if regime == "editing" and view_count == 1 and max_view_count > 1 and not config.single_view_edits:
        view_count = int(rng.integers(2, max_view_count + 1))
    sample_regime = REGIMES.get(regime) or CUSTOM_REGIMES.get_implementation(regime)
    observation = sample_regime(rng, augmented, view_count, config)
    if not observation.view_count:
        return observation
    observation = apply_corruptions(rng, observation, config.faults)
    if rng.random() < config.points_alone_share:
        return Observation(points=observation.points)
    if view_count > 1 and rng.random() < config.views_alone_share:
        return replace(observation, depths=None, points=None)
    return observation


def _sample_sparse_views(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Section 3.2.1: returns views far from a withheld one, with masks that remove points and sometimes pixels."""
    withheld_direction = rng.choice(augmented.camera_directions)
    view_indices = _sample_views_away_from_direction(rng, augmented, withheld_direction, view_count, config)
    views = augmented.decode_views(view_indices)
    image_size = views.depths.shape[1]
    mask_probability = config.single_view_occlusion if view_count == 1 else config.multi_view_occlusion
    point_masks = np.stack(
        [sample_mask(rng, image_size, config.masks) & (rng.random() < mask_probability) for _ in view_indices]
    )
    is_visible = _compute_visibility(augmented, view_indices, views.depths, point_masks, config)
    points = augmented.select_points(is_visible)
    image_masks = point_masks & (rng.random((len(view_indices), 1, 1)) < config.image_masking)
    observation = Observation.from_renders(views, augmented.cameras[view_indices], image_masks, points)
    return replace(observation, depths=views.depths * ~point_masks)


def _sample_point_dropout(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Section 3.2.2: returns an observation in which one end of the object has no points and faces no camera."""
    axis = rng.integers(3)
    direction = np.eye(3)[axis] * rng.choice([-1, 1])
    projections = augmented.points[:, axis] * direction[axis]
    relative_positions = (projections - projections.min()) / max(np.ptp(projections), 1e-6)
    uniform_samples = rng.random(len(projections))
    threshold = rng.uniform(*config.dropout_threshold)
    is_dropped = uniform_samples < 1 + (relative_positions - threshold) / config.dropout_fade
    is_dropped |= rng.random(len(projections)) < augmented.normals[:, axis] * direction[axis]
    view_indices = _sample_views_away_from_direction(rng, augmented, direction, view_count, config)
    views = augmented.decode_views(view_indices)
    empty_masks = np.zeros(views.depths.shape, bool)
    is_visible = _compute_visibility(augmented, view_indices, views.depths, empty_masks, config)
    points = augmented.select_points(is_visible & ~is_dropped)
    observation = Observation.from_renders(views, augmented.cameras[view_indices], empty_masks, points)
    return replace(observation, depths=None)


def _sample_editing(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Section 3.2.3: returns an observation in which a box has no points, and is masked in every view but the first."""
    view_indices = rng.permutation(len(augmented.cameras))[:view_count]
    views = augmented.decode_views(view_indices)
    cameras = augmented.cameras[view_indices]
    image_size = views.depths.shape[1]
    empty_masks = np.zeros(views.depths.shape, bool)
    is_visible = _compute_visibility(augmented, view_indices[:1], views.depths, empty_masks, config)
    center_index = rng.choice(np.flatnonzero(is_visible) if is_visible.any() else len(is_visible))
    center = augmented.points[center_index]
    half_extents = rng.uniform(*config.edit_box_side, 3) / 2
    # Algorithm 2 masks the convex hull of the box's projected corners: the pixels whose rays intersect the box.
    box_masks = np.zeros(views.depths.shape, bool)
    box_masks[1:] = np.isfinite(Occluders.from_box(center, half_extents).render_depths(cameras[1:], image_size))
    is_outside_box = (abs(augmented.points - center) > half_extents).any(1)
    observation = Observation.from_renders(views, cameras, box_masks, augmented.select_points(is_outside_box))
    # The first view stands for the edited image, which has no depth.
    has_depth = ~box_masks & (view_indices != view_indices[0])[:, None, None]
    return replace(observation, depths=views.depths * has_depth)


def _sample_occluded_views(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Returns random views behind the 3D occluders of the evaluation protocol."""
    view_indices = rng.permutation(len(augmented.cameras))[:view_count]
    views = augmented.decode_views(view_indices)
    cameras = augmented.cameras[view_indices]
    occluder_count = int(rng.integers(config.most_occluders + 1))
    occluders = sample_occluders(rng, augmented.points[:MAX_OCCLUDER_ANCHOR_COUNT], occluder_count)
    occlusion_masks = occluders.compute_occlusion_mask(cameras, views.depths)
    is_visible = _compute_visibility(augmented, view_indices, views.depths, occlusion_masks, config)
    return Observation.from_renders(views, cameras, occlusion_masks, augmented.select_points(is_visible))


def _sample_cloud(
    rng: np.random.Generator, augmented: AugmentedObject, view_count: int, config: RegimeConfig
) -> Observation:
    """Returns points of the whole surface with parts removed, and no views."""
    return Observation(points=sample_partial_cloud(rng, augmented.points, augmented.normals, config.partial_clouds))


# Keyed by the weight fields of `RegimeConfig`.
REGIMES = {
    "sparse_views": _sample_sparse_views,
    "point_dropout": _sample_point_dropout,
    "editing": _sample_editing,
    "occluders": _sample_occluded_views,
    "clouds": _sample_cloud,
}


def _sample_views_away_from_direction(
    rng: np.random.Generator,
    augmented: AugmentedObject,
    direction: Float[np.ndarray, "3"],
    max_view_count: int,
    config: RegimeConfig,
) -> Int[np.ndarray, " views"]:
    """Returns the indices of cameras at least `config.unobserved_angle` from `direction`, or else of the farthest."""
    cosines = augmented.camera_directions @ direction
    max_cosine = max(cosines.min(), np.cos(np.radians(config.unobserved_angle)))
    return rng.permutation(np.flatnonzero(cosines <= max_cosine))[:max_view_count]


def _compute_visibility(
    augmented: AugmentedObject,
    view_indices: Int[np.ndarray, " views"],
    depths: Float[np.ndarray, "views size size"],
    occlusion_masks: Bool[np.ndarray, "views size size"],
    config: RegimeConfig,
) -> Bool[np.ndarray, " points"]:
    """Returns whether each surface point is visible and unmasked in at least one of the views at `view_indices`."""
    use_depth = config.visibility == "depth"
    points, normals = jax.device_put((augmented.points.T, augmented.normals.T))
    visibility_per_view = [
        compute_point_visibility(points, normals, augmented.cameras[index], mask, depth if use_depth else None)
        for index, depth, mask in zip(view_indices, depths, occlusion_masks, strict=False)
    ]
    return reduce(np.logical_or, map(np.asarray, visibility_per_view))
