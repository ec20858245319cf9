"""Converts the materials and vertex attributes of a loaded mesh to an `Appearance`, without recompressing textures."""

import base64
import copy
import io
from typing import Any

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from axolotl_jax.io.gltf_document import GltfDocument
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.mesh.appearance import (
    COLOR_CHANNELS,
    DEFAULT_MATERIAL,
    UV_CHANNELS,
    Appearance,
    Material,
    MaterialVisuals,
    Texture,
    convert_srgb_to_linear,
    iter_texture_references,
)

# The file signatures of the two image formats that glTF allows without an extension.
GLTF_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8")
# The attributes of trimesh's `PBRMaterial`, by the glTF object that they belong to.
MATERIAL_FIELDS = ("name", "alphaMode", "alphaCutoff", "doubleSided", "emissiveFactor")
MATERIAL_TEXTURES = ("normalTexture", "occlusionTexture", "emissiveTexture")
PBR_FIELDS = ("metallicFactor", "roughnessFactor")
PBR_TEXTURES = ("baseColorTexture", "metallicRoughnessTexture")
# trimesh substitutes an in-memory image of this size for a missing texture.
PLACEHOLDER_SIZE = (2, 2)


def extract_appearance(
    geometry: trimesh.Trimesh, has_linear_colors: bool = False, material: Material | None = None
) -> Appearance:
    """Returns the material, UVs and colors of `geometry`.

    Args:
        geometry: A mesh whose textures were not decoded yet, if their encoding is to be preserved.
        has_linear_colors: Whether its vertex colors are linear, as in glTF, and not sRGB.
        material: Replaces the material that trimesh parsed.
    """
    visual: Any = geometry.visual
    if isinstance(visual, MaterialVisuals):
        return visual.appearance
    faces = np.asarray(geometry.faces)
    kind = getattr(visual, "kind", None)
    if kind == "texture" and material is None:
        material = _convert_trimesh_material(visual.material)
    appearance = Appearance.from_face_count(len(faces), None if material == DEFAULT_MATERIAL else material)
    colors = None
    if kind == "vertex":
        colors = visual.vertex_colors[faces] / 255
    elif kind == "face":
        colors = np.repeat(visual.face_colors[:, None] / 255, 3, 1)
    elif kind == "texture":
        if visual.uv is not None:
            appearance.corners[..., UV_CHANNELS] = np.nan_to_num(visual.uv)[faces, :2] * [1, -1] + [0, 1]
        if "color" in visual.vertex_attributes:
            colors = trimesh.visual.color.to_float(np.asarray(visual.vertex_attributes["color"]))[faces]
            has_linear_colors = isinstance(visual.material, PBRMaterial)
    if colors is not None:
        rgb = colors[..., :3] if has_linear_colors else convert_srgb_to_linear(colors[..., :3])
        alpha = colors[..., 3] if colors.shape[2] == 4 else np.ones(faces.shape)
        appearance.corners[..., COLOR_CHANNELS] = np.dstack([rgb, alpha])
    return appearance


def read_gltf_material(document: GltfDocument, index: int, resolver: AssetResolver) -> Material:
    """Returns the material at `index` of `document`, with its extensions, samplers and encoded images.

    The reader keeps only the UVs of the base color texture, and applies that texture's transform to them. A texture
    with other UVs or another transform is omitted, as is one whose image is missing or cannot be decoded.
    """
    material = copy.deepcopy(document.get_item("materials", index))
    diffuse_parameters = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
    base_reference = material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {})
    base_mapping = _get_uv_mapping(diffuse_parameters.get("diffuseTexture", base_reference))
    for parent, key in iter_texture_references(material):
        reference = parent.pop(key)
        texture = _read_gltf_texture(document, reference["index"], resolver)
        if texture is not None and _get_uv_mapping(reference) == base_mapping:
            factors = {name: reference[name] for name in ("scale", "strength") if name in reference}
            parent[key] = {"index": texture, **factors}
    return material


def is_placeholder_image(image: Image.Image) -> bool:
    """Returns whether `image` is the gray image that trimesh creates for a missing texture."""
    return not image.format and image.size == PLACEHOLDER_SIZE and len(image.getcolors() or ()) == 1


def encode_image(image: Image.Image) -> bytes:
    """Returns the PNG or JPEG bytes that `image` was opened from if it still has them, and otherwise a PNG file."""
    file = getattr(image, "fp", None)
    if isinstance(file, io.BytesIO) and file.getvalue().startswith(GLTF_IMAGE_SIGNATURES):
        return file.getvalue()
    file = io.BytesIO()
    is_png_mode = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (image if is_png_mode else image.convert("RGB")).save(file, "png")
    return file.getvalue()


def _get_uv_mapping(reference: dict[str, Any]) -> dict[str, Any]:
    """Returns the UV set and the transform of a texture `reference`."""
    return {"texCoord": reference.get("texCoord", 0)} | reference.get("extensions", {}).get("KHR_texture_transform", {})


def _read_gltf_texture(document: GltfDocument, index: int, resolver: AssetResolver) -> Texture | None:
    """Returns the texture at `index` of `document`, or None if it has no image that can be decoded."""
    texture = document.get_item("textures", index)
    image_index = texture.get("source", texture.get("extensions", {}).get("EXT_texture_webp", {}).get("source"))
    if image_index is None:
        return None
    image = document.get_item("images", image_index)
    sampler = document.get_item("samplers", texture["sampler"]) if "sampler" in texture else {}
    try:
        if "bufferView" in image:
            content = bytes(document.slice_buffer(document.get_item("bufferViews", image["bufferView"])))
        elif image.get("uri", "").startswith("data:"):
            content = base64.b64decode(image["uri"].partition(",")[2])
        else:
            content = resolver.get(image.get("uri", ""))
        return Texture(encode_image(Image.open(io.BytesIO(content))), sampler)
    except OSError:
        return None


def _convert_trimesh_material(material: Any) -> Material | None:
    """Returns trimesh's `material` as a glTF material, or None if it is the placeholder for a missing one."""

    def get_fields(field_names: tuple[str, ...], texture_names: tuple[str, ...]) -> dict[str, Any]:
        values = {name: getattr(material, name) for name in (*field_names, *texture_names)}
        return {
            name: {"index": Texture(encode_image(value))} if name in texture_names else np.asarray(value).tolist()
            for name, value in values.items()
            if value is not None
        }

    if isinstance(material, PBRMaterial):
        parameters = get_fields(PBR_FIELDS, PBR_TEXTURES)
        if material.baseColorFactor is not None:
            parameters["baseColorFactor"] = (material.baseColorFactor / 255).tolist()
        return get_fields(MATERIAL_FIELDS, MATERIAL_TEXTURES) | {"pbrMetallicRoughness": parameters}
    parameters = dict(DEFAULT_MATERIAL["pbrMetallicRoughness"])
    image = getattr(material, "image", None)
    if image is None:
        parameters["baseColorFactor"] = [*convert_srgb_to_linear(material.main_color[:3] / 255).tolist(), 1.0]
    elif is_placeholder_image(image):
        return None
    else:
        parameters["baseColorTexture"] = {"index": Texture(encode_image(image))}
    return get_fields(("name",), ()) | {"pbrMetallicRoughness": parameters}
