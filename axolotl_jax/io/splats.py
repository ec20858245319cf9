"""Parses Gaussian splats from the PLY vertex tables of 3D Gaussian Splatting and its successors."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from axolotl_jax.mesh.splats import Splats

REQUIRED_SPLAT_FIELDS = {"opacity", "scale_0", "scale_1", "rot_0"}
RGB_FIELDS = ("red", "green", "blue")
MAX_LOG_SCALE = 30
MIN_SURFACE_OPACITY = 0.3
# Gaussians that are larger than this multiple of the median represent sky or haze.
MAX_RELATIVE_SCALE = 20
# The spherical harmonic basis function of degree 0.
SH_C0 = 0.5 / np.sqrt(np.pi)


def is_splat(table: np.ndarray) -> bool:
    """Returns whether the structured array `table` has the fields of a Gaussian splat."""
    return set(table.dtype.names or ()) >= REQUIRED_SPLAT_FIELDS


def parse_splats(table: np.ndarray) -> Splats:
    """Returns the Gaussians in the structured array `table`.

    A PLY file stores opacities as logits and scales as logarithms. 2D Gaussians have no third scale. Colors are
    spherical harmonics or, as nerfstudio can export them, plain RGB.
    """
    field_names = table.dtype.names or ()

    def stack_fields(prefix: str, field_count: int, default: float = 0) -> Float[np.ndarray, "gaussians fields"]:
        names = (f"{prefix}_{index}" for index in range(field_count))
        columns = [table[name] if name in field_names else np.full(len(table), default) for name in names]
        return np.stack(columns, 1, dtype=np.float32).view(np.ndarray)

    colors = 0.5 + np.float32(SH_C0) * stack_fields("f_dc", 3)
    if "f_dc_0" not in field_names and set(RGB_FIELDS) <= set(field_names):
        colors = np.stack([table[name] for name in RGB_FIELDS], 1, dtype=np.float32).view(np.ndarray)
        colors /= 255 if table.dtype["red"].kind in "iu" or (colors > 2).any() else 1
    return Splats(
        centers=np.stack([table[axis] for axis in "xyz"], 1, dtype=np.float64).view(np.ndarray),
        scales=exponentiate_scales(stack_fields("scale", 3, default=-np.inf)),
        quaternions=stack_fields("rot", 4),
        opacities=expit(np.asarray(table["opacity"], np.float32)),
        colors=colors,
    )


def exponentiate_scales(log_scales: Float[np.ndarray, "gaussians 3"]) -> Float[np.ndarray, "gaussians 3"]:
    """Returns the scales whose logarithms are `log_scales`, limited so that they do not overflow."""
    return np.exp(log_scales.clip(max=MAX_LOG_SCALE))


def normalize_splats(splats: Splats) -> Splats:
    """Returns `splats` with float64 centers and float32 attributes, without Gaussians that have a non-finite value."""
    centers, *attributes = splats
    splats = Splats(np.asarray(centers, np.float64), *(np.array(array, np.float32) for array in attributes))
    splats.quaternions[~splats.quaternions.any(1), 0] = 1  # A zero quaternion becomes the identity.
    finite_mask = np.isfinite(splats.opacities + sum(array.sum(1) for array in splats if array.ndim == 2))
    return splats if finite_mask.all() else splats.take(finite_mask)


def get_opaque_centers(splats: Splats) -> Float[np.ndarray, "points 3"]:
    """Returns the centers of the `splats` that are opaque and narrow enough to represent a surface."""
    return splats.centers[(splats.opacities > MIN_SURFACE_OPACITY) & is_narrow(splats)]


def is_narrow(splats: Splats) -> Bool[np.ndarray, " gaussians"]:
    """Returns whether the largest scale of each of `splats` is at most `MAX_RELATIVE_SCALE` times the median."""
    max_scales = splats.scales.max(1)
    return max_scales <= MAX_RELATIVE_SCALE * np.median(max_scales)
