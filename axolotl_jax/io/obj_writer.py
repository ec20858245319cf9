"""Encodes a mesh with materials as OBJ, with its material library and textures."""

import hashlib
import io
import re

import numpy as np
from jaxtyping import Float
from PIL import Image

from axolotl_jax.mesh.appearance import (
    COLOR_CHANNELS,
    NORMAL_CHANNELS,
    UV_CHANNELS,
    Appearance,
    Texture,
    convert_linear_to_srgb,
    get_base_color,
)
from axolotl_jax.mesh.topology import Faces, Vertices

HASH_DIGIT_COUNT = 8


def encode_obj(
    stem: str, vertices: Vertices, faces: Faces, appearance: Appearance, digit_count: int
) -> tuple[bytes, dict[str, bytes]]:
    """Returns the OBJ file, with `digit_count` decimals per coordinate, and the files that it references by name.

    Each name is `stem` followed by a hash of the content, so it cannot replace another mesh's library or texture.
    """
    referenced_files = {}

    def add_file(content: bytes, suffix: str) -> str:
        name = f"{re.sub(r'[\s#]', '_', stem)}.{hashlib.sha256(content).hexdigest()[:HASH_DIGIT_COUNT]}.{suffix}"
        referenced_files[name] = content
        return name

    uvs = np.nan_to_num(appearance.corners[..., UV_CHANNELS])
    library_lines = []
    face_groups: dict[str, np.ndarray] = {}
    for material_index in np.unique(appearance.material_indices):
        mask = appearance.material_indices == material_index
        material = appearance.get_material(material_index)
        factor, texture = get_base_color(material)
        if texture is None and appearance.has_channels(COLOR_CHANNELS)[mask].any():
            colors = np.nan_to_num(appearance.corners[mask][..., COLOR_CHANNELS], nan=1)
            texture, uvs[mask] = _bake_corner_colors(convert_linear_to_srgb(colors[..., :3]))
        name = re.sub(r"\s", "_", material.get("name") or "material")
        name = f"{name}.{len(face_groups)}" if name in face_groups else name
        face_groups[name] = mask
        red, green, blue = convert_linear_to_srgb(np.array(factor[:3]))
        library_lines += [f"newmtl {name}", f"Kd {red:.6f} {green:.6f} {blue:.6f}", f"d {factor[3]:.6f}"]
        if texture is not None:
            library_lines.append(f"map_Kd {add_file(texture.content, texture.image_format)}")

    file = io.BytesIO()
    file.write(f"mtllib {add_file('\n'.join([*library_lines, '']).encode(), 'mtl')}\n".encode())
    np.savetxt(file, vertices, "v" + f" %.{digit_count}f" * 3)
    index_columns = [faces]
    corner_attributes = {"vt %.8f %.8f": uvs * [1, -1] + [0, 1]}
    if appearance.has_channels(NORMAL_CHANNELS).all():
        corner_attributes["vn %.5f %.5f %.5f"] = appearance.get_normals(vertices[faces]).round(5)
    for row_format, values in corner_attributes.items():
        rows, row_indices = np.unique(values.reshape(faces.size, -1), axis=0, return_inverse=True)
        np.savetxt(file, rows, row_format)
        index_columns.append(row_indices.reshape(-1, 3))
    corner_format = " " + "/".join(["%d"] * len(index_columns))
    face_rows = np.stack(index_columns, 2).reshape(len(faces), -1) + 1
    for name, mask in face_groups.items():
        file.write(f"usemtl {name}\n".encode())
        np.savetxt(file, face_rows[mask], "f" + corner_format * 3)
    return file.getvalue(), referenced_files


def _bake_corner_colors(colors: Float[np.ndarray, "faces 3 3"]) -> tuple[Texture, Float[np.ndarray, "faces 3 2"]]:
    """Returns `(texture, uvs)` that reproduce the sRGB corner `colors` with 2 × 2 texels for each face.

    Few programs read an OBJ file that has both textures and vertex colors.
    """
    block_count = int(np.ceil(np.sqrt(len(colors))))
    rows, columns = np.divmod(np.arange(len(colors)), block_count)
    # With this fourth texel, bilinear filtering is linear over the face.
    texels = np.concatenate([colors, (colors[:, 1] + colors[:, 2] - colors[:, 0])[:, None]], 1)
    texel_coordinates = 2 * np.stack([columns, rows], 1)[:, None] + np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    image = np.zeros((2 * block_count, 2 * block_count, 3), np.uint8)
    image[texel_coordinates[..., 1], texel_coordinates[..., 0]] = (255 * texels.clip(0, 1)).round()
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return Texture(file.getvalue()), (texel_coordinates[:, :3] + 0.5) / len(image)
