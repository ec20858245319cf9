"""Lens distortion, which is removed from each view when it is decoded."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float
from numpy.polynomial.polynomial import polyval

from axolotl_jax.errors import InputError
from axolotl_jax.observation import UNKNOWN
from axolotl_jax.observation.rectification import ViewImages

# The displacement field is smooth, so it is evaluated on a grid of this size and then interpolated.
DISPLACEMENT_GRID_SIZE = 400


@dataclass(frozen=True)
class LensDistortion:
    """OpenCV's Brown-Conrady, rational and fisheye models, and the further lens models of COLMAP."""

    radial: tuple[float, ...] = ()
    """The coefficients of r², r⁴, and so on. For a fisheye lens, r is the angle from the optical axis."""
    tangential: tuple[float, ...] = (0, 0)
    """The coefficients p1 and p2."""
    radial_denominator: tuple[float, ...] = ()
    """The coefficients of the same powers as `radial`, in the denominator of the rational model."""
    is_fisheye: bool = False
    """Whether the other terms apply to the equidistant projection instead of the perspective one."""
    thin_prism: tuple[float, ...] = (0, 0, 0, 0)
    """The coefficients of r² and r⁴ that are added to x, then those that are added to y."""
    is_radial_first: bool = False
    """Whether the tangential and thin-prism terms apply to the radially distorted point, as in Project Aria."""
    fov_angle: float = 0
    """The angle ω of the field-of-view model of Devernay and Faugeras, or 0."""
    division: float = 0
    """The coefficient of Fitzgibbon's division model."""
    unified: tuple[float, ...] = (0, 0)
    """The parameters α and β of the enhanced unified camera model."""

    def __post_init__(self) -> None:
        if not np.isfinite(self._coefficients).all():
            raise InputError(f"the lens distortion has NaN or infinite coefficients: {self._coefficients}")

    @property
    def is_pinhole(self) -> bool:
        """Whether the lens has no distortion."""
        return not (self.is_fisheye or any(self._coefficients))

    def distort_points(
        self, x: Float[np.ndarray, " *points"], y: Float[np.ndarray, " *points"]
    ) -> tuple[Float[np.ndarray, " *points"], Float[np.ndarray, " *points"]]:
        """Returns the distorted `(x, y)` for normalized image coordinates, which lie on the plane z = 1.

        The result is NaN where the model is undefined.
        """
        x, y = np.array([x, y]) * self._compute_projection_scale(np.maximum(np.hypot(x, y), 1e-9))
        squared_radius = x * x + y * y
        scale = polyval(squared_radius, [1, *self.radial]) / polyval(squared_radius, [1, *self.radial_denominator])
        if self.is_radial_first:
            x, y = np.array([x, y]) * scale
            squared_radius = x * x + y * y
            scale = 1
        p1, p2 = self.tangential
        s1, s2, s3, s4 = self.thin_prism
        scale = scale + 2 * (p1 * y + p2 * x)
        return (
            x * scale + polyval(squared_radius, [0, p2 + s1, s2]),
            y * scale + polyval(squared_radius, [0, p1 + s3, s4]),
        )

    def undistort_view(self, view_images: ViewImages, intrinsics: Float[np.ndarray, "4"]) -> ViewImages:
        """Returns `view_images` resampled to a pinhole camera with the same `intrinsics`."""
        if self.is_pinhole:
            return view_images
        source_coordinates = self._compute_undistortion_map(intrinsics, *view_images.labels.shape)

        def remap_image(image: np.ndarray, fill_value: int = 0, interpolation: int = cv2.INTER_NEAREST) -> np.ndarray:
            image = np.ascontiguousarray(image)
            return cv2.remap(image, source_coordinates, None, interpolation, borderValue=fill_value)

        background_depth = view_images.background_depth
        return ViewImages(
            remap_image(view_images.image, interpolation=cv2.INTER_LINEAR),
            remap_image(view_images.labels, fill_value=UNKNOWN),
            remap_image(view_images.depth),
            None if background_depth is None else remap_image(background_depth),
        )

    def _compute_projection_scale(self, radius: Float[np.ndarray, " *points"]) -> Float[np.ndarray, " *points"]:
        """Returns the ratio of the lens's projected radius to the perspective `radius`, before the polynomial terms."""
        if self.is_fisheye:
            return np.arctan(radius) / radius
        if self.fov_angle:
            return np.arctan(2 * radius * np.tan(self.fov_angle / 2)) / (radius * self.fov_angle)
        if self.division:
            return 2 / (1 + np.sqrt(1 - 4 * self.division * radius**2))
        alpha, beta = self.unified
        return 1 / (alpha * np.sqrt(beta * radius**2 + 1) + 1 - alpha)

    def _compute_undistortion_map(
        self, intrinsics: Float[np.ndarray, "4"], height: int, width: int
    ) -> Float[np.ndarray, "height width 2"]:
        """Returns the (x, y) pixel coordinates in the distorted image of each undistorted pixel."""
        fx, fy, cx, cy = intrinsics.tolist()
        grid_size = DISPLACEMENT_GRID_SIZE
        rows, columns = (np.indices((grid_size, grid_size)) + 0.5) * [[[height / grid_size]], [[width / grid_size]]]
        with np.errstate(invalid="ignore"):
            x, y = self.distort_points((columns - cx) / fx, (rows - cy) / fy)
        displacements = np.dstack([x * fx + cx - columns, y * fy + cy - rows]).astype(np.float32)
        coordinates = np.nan_to_num(cv2.resize(displacements, (width, height)), copy=False, nan=-2 * (width + height))
        coordinates[..., 0] += np.arange(width)
        coordinates[..., 1] += np.arange(height)[:, None]
        return coordinates

    @property
    def _coefficients(self) -> list[float]:
        return [
            *self.radial,
            *self.tangential,
            *self.radial_denominator,
            *self.thin_prism,
            self.fov_angle,
            self.division,
            *self.unified,
        ]
