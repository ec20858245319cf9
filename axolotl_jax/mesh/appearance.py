"""The materials and per-corner attributes of a mesh, which survive welding, cutting and stitching."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from trimesh.visual import ColorVisuals

from axolotl_jax.mesh.topology import compute_area_vectors, normalize_vectors

# A glTF material object in which the `index` of each texture reference is a `Texture`.
type Material = dict[str, Any]

# The channels of a corner: glTF texture coordinates (v = 0 at the top of the image), linear RGBA, and a normal.
UV_CHANNELS = slice(0, 2)
COLOR_CHANNELS = slice(2, 6)
NORMAL_CHANNELS = slice(6, 9)
CHANNEL_COUNT = 9
# glTF's own default is fully metallic, which renders dark without an environment map.
DEFAULT_MATERIAL: Material = {
    "name": "axolotl_default",
    "pbrMetallicRoughness": {"metallicFactor": 0.0, "roughnessFactor": 0.8},
}


@dataclass(frozen=True)
class Texture:
    """An encoded image and its sampler."""

    content: bytes
    """The bytes of a PNG or JPEG file."""
    sampler: dict[str, Any] = field(default_factory=dict, hash=False)
    """The glTF sampler object."""

    @property
    def image_format(self) -> str:
        """The format of `content`, "png" or "jpeg"."""
        return "png" if self.content.startswith(b"\x89PNG") else "jpeg"


@dataclass(frozen=True, eq=False)
class Appearance:
    """The material of each face, and the attributes of each of its corners."""

    materials: tuple[Material, ...]
    """The materials that `material_indices` refers to."""
    material_indices: Int[np.ndarray, " faces"]
    """Each face's index into `materials`, or -1 for `DEFAULT_MATERIAL`."""
    corners: Float[np.ndarray, "faces 3 9"]
    """The attributes, NaN where absent. Normals are in the basis of `compute_face_bases`, and rotate with it."""

    @classmethod
    def from_face_count(cls, face_count: int, material: Material | None = None) -> Appearance:
        """Returns the appearance of `face_count` faces that have `material` and no attributes."""
        corners = np.full((face_count, 3, CHANNEL_COUNT), np.nan)
        if material is None:
            return cls((), np.full(face_count, -1), corners)
        return cls((material,), np.zeros(face_count, int), corners)

    @classmethod
    def concatenate(cls, appearances: list[Appearance]) -> Appearance:
        """Returns the appearance of the faces of all `appearances`. Equal materials are stored once."""
        materials: list[Material] = []
        material_indices = []
        for appearance in appearances:
            materials += [material for material in appearance.materials if material not in materials]
            index_map = np.array([*map(materials.index, appearance.materials), -1])
            material_indices.append(index_map[appearance.material_indices])
        corners = np.concatenate([appearance.corners for appearance in appearances])
        return cls(tuple(materials), np.concatenate(material_indices), corners)

    def get_material(self, index: int) -> Material:
        """Returns the material for a value of `material_indices`."""
        return (*self.materials, DEFAULT_MATERIAL)[index]

    def has_channels(self, channels: slice) -> Bool[np.ndarray, " faces"]:
        """Returns whether each face has the attribute in `channels`."""
        return np.isfinite(self.corners[:, 0, channels.start])

    def take(self, face_indices: Int[np.ndarray, " selected"] | Bool[np.ndarray, " faces"]) -> Appearance:
        """Returns the appearance of the faces that `face_indices`, an integer array or a boolean mask, selects."""
        return Appearance(self.materials, self.material_indices[face_indices], self.corners[face_indices])

    def get_normals(self, triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "faces 3 3"]:
        """Returns the corner normals in the coordinates of the faces' `triangles`."""
        return self.corners[..., NORMAL_CHANNELS] @ compute_face_bases(triangles)

    def with_normals(
        self, normals: Float[np.ndarray, "faces 3 3"], triangles: Float[np.ndarray, "faces 3 3"]
    ) -> Appearance:
        """Returns a copy with the corner `normals`, which are in the coordinates of the faces' `triangles`."""
        corners = self.corners.copy()
        corners[..., NORMAL_CHANNELS] = normalize_vectors(normals) @ compute_face_bases(triangles).swapaxes(1, 2)
        return replace(self, corners=corners)


class MaterialVisuals(ColorVisuals):
    """Vertex colors that also carry the `Appearance` of the faces, which `write_mesh` writes to GLB and OBJ.

    trimesh's own `TextureVisuals` have one material, and require vertices to be split at UV seams.
    """

    def __init__(self, appearance: Appearance, vertex_colors: UInt8[np.ndarray, "vertices 3"] | None) -> None:
        super().__init__(vertex_colors=vertex_colors)
        self.appearance = appearance

    def copy(self) -> MaterialVisuals:
        """Returns a copy that shares the immutable `appearance`."""
        return MaterialVisuals(self.appearance, np.array(self.vertex_colors) if self.kind else None)

    def update_faces(self, mask: Any) -> None:
        """Keeps only the faces that `mask` selects."""
        super().update_faces(mask)
        self.appearance = self.appearance.take(mask)


def compute_face_bases(triangles: Float[np.ndarray, "faces 3 3"]) -> Float[np.ndarray, "faces 3 3"]:
    """Returns an orthonormal basis for each of `triangles`, as rows. It is the identity for a triangle with no area."""
    normals = normalize_vectors(compute_area_vectors(triangles))
    tangents = normalize_vectors(triangles[:, 1] - triangles[:, 0])
    bases = np.stack([tangents, np.cross(normals, tangents), normals], 1)
    return np.where(np.linalg.det(bases)[:, None, None] > 0.5, bases, np.eye(3))


def iter_texture_references(material: Material) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields `(parent, key)` for each texture reference `parent[key]` in `material`, including its extensions."""
    for key, value in list(material.items()):
        if isinstance(value, dict) and key.endswith("Texture") and "index" in value:
            yield material, key
        elif isinstance(value, dict):
            yield from iter_texture_references(value)


def get_base_color(material: Material) -> tuple[list[float], Texture | None]:
    """Returns the linear RGBA base color factor of `material`, and its base color texture if it has one."""
    parameters = material.get("pbrMetallicRoughness", {})
    return parameters.get("baseColorFactor", [1.0] * 4), parameters.get("baseColorTexture", {}).get("index")


def convert_srgb_to_linear(srgb: Float[np.ndarray, " *any"]) -> Float[np.ndarray, " *any"]:
    """Returns the linear intensities of `srgb` values in [0, 1]."""
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def convert_linear_to_srgb(linear: Float[np.ndarray, " *any"]) -> Float[np.ndarray, " *any"]:
    """Returns the sRGB values of `linear` intensities in [0, 1]."""
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
