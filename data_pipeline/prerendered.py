"""Reads objects rendered by the tools of TRELLIS or Hunyuan3D: `mesh.ply`, `transforms.json` and RGBA images.

Both store their cameras in Blender's world frame, with +Z up and OpenGL camera axes. TRELLIS's mesh is in that frame
too, but Hunyuan3D's has +Y up. Hunyuan3D's own surface samples, of a double-walled shell in [0, 1]³, are not used.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors
from axolotl_jax.geometry import Cameras, Frame
from axolotl_jax.io.images import open_image
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.nerfstudio import TRANSFORMS_FILE_NAME, parse_focal_length, parse_frame_pose, read_frames
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering.rasterizer import rasterize_triangles

MESH_FILE_NAME = "mesh.ply"
HUNYUAN_DIRECTORY_NAME = "render_cond"
Z_UP_TO_Y_UP = Frame(rotation=np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]]))
MIN_SILHOUETTE_IOU = 0.6  # Transparent and alpha-masked materials keep the IoU of a correct mesh below 1.


def read_upright_mesh(directory: Path) -> TexturedMesh:
    """Returns the mesh in the render `directory`, with +Y up."""
    mesh = read_mesh(directory / MESH_FILE_NAME)
    if directory.resolve().name == HUNYUAN_DIRECTORY_NAME:
        return mesh
    return replace(mesh, triangles=Z_UP_TO_Y_UP.to_model(mesh.triangles))


@dataclass(frozen=True, eq=False)
class PrerenderedObject:
    """A mesh and its cameras in the model frame, with intrinsics for images of `image_size` pixels."""

    mesh: TexturedMesh
    cameras: Cameras
    image_paths: list[Path]
    image_size: int

    @classmethod
    def from_directory(cls, directory: Path, max_view_count: int, image_size: int) -> PrerenderedObject:
        """Returns the object in `directory`, with at most `max_view_count` views. Images are not read yet."""
        mesh, frame = read_upright_mesh(directory).normalize_to_model_frame()
        transforms_path = directory / TRANSFORMS_FILE_NAME
        _, views = read_frames(transforms_path)
        if len(views) > max_view_count:
            # Select at random: in these rigs, every second camera is on the same side of the object.
            indices = np.random.default_rng(0).permutation(len(views))[:max_view_count]
            views = [views[index] for index in sorted(indices)]
        with attribute_errors_to(transforms_path):
            if not views or not all(view.get("camera_angle_x") for view in views):
                raise InputError("has no usable cameras: expected a list 'frames', each with a 'camera_angle_x'")
            poses = np.array([parse_frame_pose(view) for view in views])
            focal_lengths = np.array(
                [parse_focal_length({"camera_angle_x": view["camera_angle_x"]}, "x", image_size) for view in views]
            )
        image_paths = [directory / Path(view["file_path"]).name for view in views]
        principal_points = np.full((len(views), 2), image_size / 2)
        cameras = Cameras(np.column_stack([focal_lengths, focal_lengths, principal_points]), poses)
        cameras = frame.cameras_to_model(Z_UP_TO_Y_UP.cameras_to_model(cameras))
        cameras = Cameras(np.asarray(cameras.intrinsics, np.float32), np.asarray(cameras.poses, np.float32))
        return cls(mesh, cameras, image_paths, image_size)

    def iter_views(self) -> Iterator[tuple[UInt8[np.ndarray, "size size 3"], Float[np.ndarray, "size size"]]]:
        """Yields `(image, depth)` for each view: the stored image on white, and the rasterized depth of the mesh.

        Raises:
            InputError: After the last view, if the silhouettes of the images and the mesh do not match.
        """
        intersection_area = 0
        union_area = 0
        rasterized = rasterize_triangles(self.mesh.triangles, self.cameras, self.image_size, self.image_size)
        for path, (depth, _) in zip(self.image_paths, rasterized, strict=True):
            with wrap_read_errors(path, "an image"):
                image = open_image(path).convert("RGBA")
            if image.width != image.height:
                raise InputError(f"a rendered image must be square, got {image.width}×{image.height}", path=path)
            image = image.resize((self.image_size, self.image_size), Image.Resampling.BILINEAR)
            image_mask = np.asarray(image.getchannel("A")) > 127
            mesh_mask = depth > 0
            intersection_area += int((image_mask & mesh_mask).sum())
            union_area += int((image_mask | mesh_mask).sum())
            composited = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
            yield np.asarray(composited.convert("RGB")), depth
        if intersection_area <= MIN_SILHOUETTE_IOU * union_area:
            raise InputError(
                f"the images do not match {MESH_FILE_NAME}: their silhouettes have an IoU of "
                f"{intersection_area / max(union_area, 1):.0%}, expected more than {MIN_SILHOUETTE_IOU:.0%}"
            )
