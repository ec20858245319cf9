"""Reads the Gaussian splats of a glTF file, which are point primitives with `KHR_gaussian_splatting`."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from axolotl_jax.errors import InputError
from axolotl_jax.io.compressed_splats import BYTES_PER_GAUSSIAN
from axolotl_jax.io.gltf_document import GltfDocument, read_gltf_chunks, read_gltf_document
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.scanner_formats import check_declared_count
from axolotl_jax.io.splats import SH_C0, normalize_splats
from axolotl_jax.mesh.splats import Splats

SPLAT_EXTENSION = "KHR_gaussian_splatting"
# The number of components of each attribute, in the order of the fields of `Splats`.
ATTRIBUTE_WIDTHS = {
    "POSITION": 3,
    f"{SPLAT_EXTENSION}:SCALE": 3,
    f"{SPLAT_EXTENSION}:ROTATION": 4,
    f"{SPLAT_EXTENSION}:OPACITY": 1,
    f"{SPLAT_EXTENSION}:SH_DEGREE_0_COEF_0": 3,
}


def read_gltf_splats(path: Path) -> Splats | None:
    """Returns the visible Gaussians of the glTF file at `path` in its world frame, or None if it has no splat."""
    content, _ = read_gltf_chunks(path)
    if not any(_is_splat(primitive) for mesh in content.get("meshes", ()) for primitive in mesh["primitives"]):
        return None
    document = read_gltf_document(path, AssetResolver(path))
    instances = []
    for index, scene_node in document.traverse_scene().items():
        node = document.get_item("nodes", index)
        if scene_node.is_visible and "mesh" in node:
            primitives = filter(_is_splat, document.get_item("meshes", node["mesh"])["primitives"])
            instances += [(primitive["attributes"], scene_node.world_matrix) for primitive in primitives]
    if not instances:
        return None
    if any(not ATTRIBUTE_WIDTHS.keys() <= attributes.keys() for attributes, _ in instances):
        raise InputError(f"a splat needs the attributes {', '.join(ATTRIBUTE_WIDTHS)}; convert it to PLY or SPZ")
    counts = [document.get_item("accessors", attributes["POSITION"])["count"] for attributes, _ in instances]
    check_declared_count(sum(counts), BYTES_PER_GAUSSIAN)
    parts = [_transform_splats(_read_primitive(document, attributes), matrix) for attributes, matrix in instances]
    return Splats(*map(np.concatenate, zip(*parts, strict=True)))


def _is_splat(primitive: dict) -> bool:
    return SPLAT_EXTENSION in primitive.get("extensions", {})


def _read_primitive(document: GltfDocument, attributes: dict[str, int]) -> Splats:
    """Returns the Gaussians whose accessors are `attributes`. Scales and opacities are stored linearly."""
    arrays = []
    count = document.get_item("accessors", attributes["POSITION"])["count"]
    for name, width in ATTRIBUTE_WIDTHS.items():
        if "bufferView" not in document.get_item("accessors", attributes[name]):
            raise InputError(f"the splat's attribute {name} is compressed by an extension; convert it to PLY or SPZ")
        array = document.read_accessor(attributes[name])
        if array.shape != (count, width):
            raise InputError(f"the splat's attribute {name} must have shape {count, width}, got {array.shape}")
        arrays.append(array)
    centers, scales, xyzw, opacities, coefficients = arrays
    if (scales < 0).any():
        raise InputError("the splat has negative scales, as in a draft of the extension; convert it to PLY or SPZ")
    return normalize_splats(Splats(centers, scales, np.roll(xyzw, 1, 1), opacities[:, 0], 0.5 + SH_C0 * coefficients))


def _transform_splats(splats: Splats, matrix: Float[np.ndarray, "4 4"]) -> Splats:
    """Returns `splats` after the affine transform `matrix`, which may scale unevenly or reflect."""
    linear = matrix[:3, :3]
    if not np.isfinite(matrix).all() or abs(linear).max() > 1e30:
        raise InputError("a node of the splat has a non-finite or excessive transform")
    quaternions = splats.quaternions / abs(splats.quaternions).max(1, keepdims=True)
    axes = linear @ Rotation.from_quat(quaternions, scalar_first=True).as_matrix() * splats.scales[:, None]
    rotations, scales, _ = np.linalg.svd(axes)
    rotations *= np.linalg.det(rotations)[:, None, None]
    return splats._replace(
        centers=splats.centers @ linear.T + matrix[:3, 3],
        scales=scales,
        quaternions=Rotation.from_matrix(rotations).as_quat(scalar_first=True),
    )
