"""A dataset record in one placement, from which observations are sampled."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from axolotl_jax.data_pipeline.augmentation import transform_surface
from axolotl_jax.data_pipeline.records import Record, decode_views
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.rendering import RenderedViews


@dataclass(frozen=True, eq=False)
class AugmentedObject:
    """The surface and the cameras of `record`, in the model coordinates of `frame`."""

    record: Record
    frame: Frame
    points: Float[np.ndarray, "points 3"]
    """Points on the outer surface of the mesh, with the surface offset removed."""
    normals: Float[np.ndarray, "points 3"]
    cameras: Cameras

    @classmethod
    def from_record(cls, record: Record, frame: Frame) -> AugmentedObject:
        """Returns `record` in the placement `frame`."""
        surface = transform_surface(record["surface"], frame)
        normals = surface[:, 3:]
        points = surface[:, :3] - normals * np.float32(record["skin"] * frame.scale)
        model_cameras = frame.cameras_to_model(Cameras(record["intrinsics"], record["poses"]))
        cameras = Cameras(record["intrinsics"], np.array(model_cameras.poses, np.float32))
        if np.linalg.det(frame.rotation) < 0:
            # `decode_views` flips the images. A record's principal points are at the image center.
            cameras = cameras.flip_horizontally(image_width=2 * record["intrinsics"][:, 2])
        return cls(record, frame, points, normals, cameras)

    @property
    def camera_directions(self) -> Float[np.ndarray, "views 3"]:
        """The negated optical axes: unit vectors from the object toward each camera."""
        return -np.asarray(self.cameras.rotations[:, :, 2])

    def select_points(self, mask: Bool[np.ndarray, " points"]) -> Float[np.ndarray, "selected 3"]:
        """Returns `points[mask]`, several times faster, by selecting from each coordinate's contiguous array."""
        indices = np.flatnonzero(mask)
        return np.stack([coordinates.take(indices) for coordinates in self.points.T], 1)

    def decode_views(self, view_indices: Int[np.ndarray, " views"]) -> RenderedViews:
        """Returns the images and depth maps at `view_indices`, flipped and scaled to match `frame`."""
        return decode_views(self.record, view_indices, np.linalg.det(self.frame.rotation) < 0, self.frame.scale)
