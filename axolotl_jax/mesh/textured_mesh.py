"""The data type of a triangle soup with vertex colors and textures."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int, UInt8

from axolotl_jax.arrays import Points
from axolotl_jax.geometry.frames import Frame

DEFAULT_COLOR = (0.75, 0.75, 0.75)


@dataclass(frozen=True, eq=False)
class TexturedMesh:
    """A triangle soup whose albedo is the interpolated corner color times the face's texture."""

    triangles: Float[np.ndarray, "faces 3 3"]
    """The position of each corner of each face."""
    colors: Float[np.ndarray, "faces 3 3"]
    """The sRGB color of each corner, in [0, 1]."""
    uvs: Float[np.ndarray, "faces 3 2"]
    """The texture coordinates of each corner. v increases toward the top of the image."""
    texture_indices: Int[np.ndarray, " faces"]
    """Each face's index into `textures`, or -1 for none."""
    textures: tuple[UInt8[np.ndarray, "height width 3"], ...] = ()
    """The RGB texture images."""

    @classmethod
    def from_triangles(
        cls, triangles: Float[np.ndarray, "faces 3 3"], color: tuple[float, ...] = DEFAULT_COLOR
    ) -> TexturedMesh:
        """Returns a mesh of `triangles` with the uniform `color` and no textures."""
        face_count = len(triangles)
        colors = np.broadcast_to(np.array(color, np.float32), (face_count, 3, 3))
        return cls(triangles, colors, np.zeros((face_count, 3, 2), np.float32), np.full(face_count, -1))

    @classmethod
    def concatenate(cls, meshes: list[TexturedMesh]) -> TexturedMesh:
        """Returns one mesh with the faces of all `meshes`. A texture object that they share is stored once."""
        textures_by_id = {id(texture): texture for mesh in meshes for texture in mesh.textures}
        indices_by_id = {texture_id: index for index, texture_id in enumerate(textures_by_id)}
        texture_indices = []
        for mesh in meshes:
            # The last entry maps -1 to itself.
            index_map = np.array([*(indices_by_id[id(texture)] for texture in mesh.textures), -1])
            texture_indices.append(index_map[mesh.texture_indices])
        return cls(
            np.concatenate([mesh.triangles for mesh in meshes]),
            np.concatenate([mesh.colors for mesh in meshes]),
            np.concatenate([mesh.uvs for mesh in meshes]),
            np.concatenate(texture_indices),
            tuple(textures_by_id.values()),
        )

    @property
    def is_untextured(self) -> bool:
        """Whether the mesh has no textures and every corner has `DEFAULT_COLOR`."""
        return not self.textures and bool((self.colors == np.array(DEFAULT_COLOR, np.float32)).all())

    def normalize_to_model_frame(self) -> tuple[TexturedMesh, Frame]:
        """Returns `(mesh, frame)`: the mesh centered and scaled to [-1, 1], and the transform that was applied."""
        frame = Frame.from_bounding_box(self.triangles.reshape(-1, 3))
        return self.transform_to_frame(frame), frame

    def transform_to_frame(self, frame: Frame) -> TexturedMesh:
        """Returns the mesh with `frame.to_model` applied to its triangles."""
        return replace(self, triangles=frame.to_model(self.triangles))

    def sample_colors(self, face_indices: Int[np.ndarray, " points"], points: Points) -> Float[np.ndarray, "points 3"]:
        """Returns the unlit color, in [0, 1], at each of `points`, which lie on the faces `face_indices`."""
        offsets = self.triangles[face_indices] - points[:, None]
        barycentrics = np.linalg.norm(np.cross(np.roll(offsets, 1, 1), np.roll(offsets, 2, 1)), axis=2) + 1e-30
        barycentrics /= barycentrics.sum(1, keepdims=True)
        colors = np.einsum("pc,pcv->pv", barycentrics, self.colors[face_indices])
        uvs = np.einsum("pc,pcv->pv", barycentrics, self.uvs[face_indices])
        for texture_index, texture in enumerate(self.textures):
            uses_texture = self.texture_indices[face_indices] == texture_index
            texture_shape = np.array(texture.shape[:2])
            rows, columns = np.minimum(uvs[uses_texture, ::-1] % 1 * texture_shape, texture_shape - 1).astype(int).T
            colors[uses_texture] *= texture[-1 - rows, columns] / 255
        return colors.clip(0, 1)
