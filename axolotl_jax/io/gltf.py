"""Loads glTF as a viewer shows it, including what trimesh misreads or ignores.

That is meshopt, sparse and quantized attributes, texture transforms, hidden nodes, morph weights and skinning. The JSON
document is rewritten to add a private extension to each primitive. trimesh then calls `_decode_attributes` on the
primitive before it builds a mesh from it.
"""

import copy
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from jaxtyping import Float
from trimesh.exchange.gltf.extensions import register_handler

from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.io.gltf_document import (
    FLOAT32_COMPONENT_TYPE,
    MESHOPT_EXTENSIONS,
    GltfDocument,
    SceneNode,
    dequantize_values,
    read_gltf_document,
)
from axolotl_jax.io.json_files import JsonObject
from axolotl_jax.io.mesh_limits import check_mesh_size
from axolotl_jax.io.path_resolution import AssetResolver

DECODE_EXTENSION = "AXOLOTL_decode"
DRACO_EXTENSION = "KHR_draco_mesh_compression"
# The name prefixes of the extensions that are implemented, and of those that do not affect geometry.
ACCEPTED_EXTENSION_PREFIXES = (
    DRACO_EXTENSION, *MESHOPT_EXTENSIONS, "KHR_mesh_quantization", "KHR_node_visibility", "KHR_gaussian_splatting",
    "KHR_materials_", "EXT_materials_", "ADOBE_materials_", "KHR_techniques_", "KHR_texture_", "EXT_texture_",
    "MSFT_texture_", "MSFT_packing_", "KHR_lights_", "EXT_lights_", "KHR_animation_", "KHR_audio", "KHR_xmp",
    "KHR_interactivity", "KHR_node_hoverability", "KHR_node_selectability",
)  # fmt: skip
# POSITION, NORMAL, COLOR_0 and TEXCOORD_0.
DECODED_ATTRIBUTE_COUNT = 4
MORPHED_ATTRIBUTES = ("POSITION", "NORMAL", "COLOR_", "TEXCOORD_")
TRIANGLES_MODE = 4
UNUSED_ACCESSOR = {"componentType": FLOAT32_COMPONENT_TYPE, "count": 1, "type": "SCALAR"}


def load_gltf(path: Path, resolver: AssetResolver) -> trimesh.Scene:
    """Returns the scene in the .gltf or .glb file at `path`. `resolver` loads its external buffers and textures."""
    document = read_gltf_document(path, resolver)
    content = document.content
    required_extensions = content.get("extensionsRequired", ())
    for name in required_extensions:
        if not name.startswith(ACCEPTED_EXTENSION_PREFIXES):
            raise InputError(f"requires the extension {name}, which is not supported; export the mesh without it")
    for material in content.get("materials", ()):
        _convert_specular_glossiness(material)
    scene_nodes = document.traverse_scene()
    document.get_scene()["nodes"] = document.list_root_indices()
    _remove_hidden_meshes(document, scene_nodes)
    _check_scene_size(document)
    _instantiate_meshes(document, scene_nodes)
    _prepare_accessors(document)
    resolver.virtual_files = {f"{DECODE_EXTENSION}/{index}": buffer for index, buffer in enumerate(document.buffers)}
    content["buffers"] = [{"uri": name} for name in resolver.virtual_files]
    with wrap_read_errors(path, "glTF"):
        scene = trimesh.load_scene(io.BytesIO(json.dumps(content).encode()), "gltf", resolver, process=False)

    # Only base colors are rendered, so a missing normal map is ignored and an unreadable color texture is reported.
    resolver.missing_names = set()
    for geometry in scene.geometry.values():
        decode_spec = geometry.metadata.get(DECODE_EXTENSION, {"is_decoded": True})
        # Vertices that Draco fails to decode remain zero.
        if not decode_spec.get("is_decoded") or (
            DRACO_EXTENSION in required_extensions and not geometry.vertices.any()
        ):
            raise InputError("a primitive has corrupt attributes that cannot be decoded")
        if decode_spec.get("texture_name") and geometry.visual.material.baseColorTexture is None:
            resolver.missing_names.add(decode_spec["texture_name"])
    return scene


def _convert_specular_glossiness(material: JsonObject) -> None:
    """Makes the diffuse color of `material` its base color, in place. trimesh would mix in the specular color."""
    extension = material.get("extensions", {}).pop("KHR_materials_pbrSpecularGlossiness", None)
    if extension:
        material["pbrMetallicRoughness"] = {
            name.replace("diffuse", "baseColor"): value
            for name, value in extension.items()
            if name.startswith("diffuse")
        }


def _remove_hidden_meshes(document: GltfDocument, scene_nodes: dict[int, SceneNode]) -> None:
    """Removes the mesh of each node that is not a visible one of `scene_nodes`, and all cameras."""
    for index, node in enumerate(document.content.get("nodes", ())):
        node.pop("camera", None)  # trimesh would drop the children of a camera node.
        if index not in scene_nodes or not scene_nodes[index].is_visible:
            node.pop("mesh", None)
        elif "EXT_mesh_gpu_instancing" in node.get("extensions", ()):
            raise InputError("EXT_mesh_gpu_instancing is not supported; export the mesh without instancing")


def _check_scene_size(document: GltfDocument) -> None:
    """Checks the counts that the accessors declare, summed over every node's instance of each primitive."""
    node_counts = Counter(node["mesh"] for node in document.content.get("nodes", ()) if "mesh" in node)
    face_count = 0
    vertex_count = 0
    instance_count = 0
    for mesh_index, node_count in node_counts.items():
        mesh = document.get_item("meshes", mesh_index)
        # The specification requires that a primitive without positions is skipped.
        mesh["primitives"] = [primitive for primitive in mesh["primitives"] if "POSITION" in primitive["attributes"]]
        for primitive in mesh["primitives"]:
            position_index = primitive["attributes"]["POSITION"]
            corner_count = document.get_item("accessors", primitive.get("indices", position_index))["count"]
            mode = primitive.get("mode", TRIANGLES_MODE)
            if mode >= TRIANGLES_MODE:  # Lower modes are points and lines, and higher ones are strips and fans.
                face_count += node_count * (corner_count // 3 if mode == TRIANGLES_MODE else corner_count)
            vertex_count += node_count * document.get_item("accessors", position_index)["count"]
            instance_count += node_count
    check_mesh_size(face_count, vertex_count, instance_count)


def _instantiate_meshes(document: GltfDocument, scene_nodes: dict[int, SceneNode]) -> None:
    """Replaces the meshes by one copy, with decode specs, for each combination of mesh, morph weights and skin.

    Only the joints position a skinned mesh, and not the transform of its node. So it moves to a new root node.
    """
    nodes = document.content.get("nodes", [])
    meshes: list[JsonObject] = []
    mesh_indices: dict[tuple[Any, ...], int] = {}
    for node in [node for node in nodes if "mesh" in node]:
        if not document.content.get("skins"):  # Some tools strip the skins, but leave the references to them.
            node.pop("skin", None)
        source_index = node.pop("mesh")
        source_mesh = document.get_item("meshes", source_index)
        weights = node.get("weights", source_mesh.get("weights", ()))
        key = (source_index, node.get("skin"), *weights)
        if key not in mesh_indices:
            mesh_indices[key] = len(meshes)
            meshes.append({"primitives": copy.deepcopy(source_mesh["primitives"])})
            skin_spec = _make_skin_spec(document, node["skin"], scene_nodes) if "skin" in node else {}
            for primitive in meshes[-1]["primitives"]:
                decode_spec = _make_decode_spec(document, primitive) | skin_spec
                decode_spec["displacement_accessors"] = _blend_morph_targets(document, primitive, weights)
                primitive["extensions"][DECODE_EXTENSION] = decode_spec
        if "skin" in node:
            document.get_scene()["nodes"].append(len(nodes))
            nodes.append({"mesh": mesh_indices[key]})
        else:
            node["mesh"] = mesh_indices[key]
    document.content["meshes"] = meshes


def _make_decode_spec(document: GltfDocument, primitive: JsonObject) -> JsonObject:
    """Returns the parameters of `_decode_attributes` for `primitive`, and appends accessors for its outputs."""
    accessors = {name: document.get_item("accessors", index) for name, index in primitive["attributes"].items()}
    # Primitives may share accessors, so each decoded attribute is written to a new one.
    first_output_accessor = len(document.content["accessors"])
    document.content["accessors"] += [UNUSED_ACCESSOR] * DECODED_ATTRIBUTE_COUNT
    material = document.get_item("materials", primitive["material"]) if "material" in primitive else {}
    texture = material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {})
    uv_transform = texture.get("extensions", {}).get("KHR_texture_transform", {})
    # trimesh warns about any extension of a primitive that it does not know. Only Draco affects the geometry.
    primitive["extensions"] = {
        name: extension for name, extension in primitive.get("extensions", {}).items() if name == DRACO_EXTENSION
    }
    return {
        "first_output_accessor": first_output_accessor,
        "normalized_attributes": [name for name, accessor in accessors.items() if accessor.get("normalized")],
        "material_index": primitive.get("material"),
        "texture_name": f"the texture of {material.get('name') or 'a material'}" if texture else None,
        "uv_attribute": f"TEXCOORD_{uv_transform.get('texCoord', texture.get('texCoord', 0))}",
        "uv_transform": uv_transform,
    }


def _make_skin_spec(document: GltfDocument, skin_index: int, scene_nodes: dict[int, SceneNode]) -> JsonObject:
    """Returns the part of a decode spec that holds each joint's world matrix times its inverse bind matrix."""
    skin = document.get_item("skins", skin_index)
    joint_count = len(skin["joints"])
    joint_matrices = np.reshape(
        [scene_nodes[index].world_matrix if index in scene_nodes else np.eye(4) for index in skin["joints"]], (-1, 4, 4)
    )
    if "inverseBindMatrices" in skin:
        inverse_bind_matrices = document.read_accessor(skin["inverseBindMatrices"])[:joint_count]
        if inverse_bind_matrices.shape != (joint_count, 16):
            raise InputError(f"skins[{skin_index}] lacks an inverse bind matrix for some of its {joint_count} joints")
        joint_matrices = joint_matrices @ inverse_bind_matrices.reshape(-1, 4, 4).swapaxes(1, 2)
    return {"joint_matrices": joint_matrices.tolist()}


def _blend_morph_targets(document: GltfDocument, primitive: JsonObject, weights: list[float]) -> dict[str, int]:
    """Appends an accessor with the weighted sum of the morph targets of each attribute, and returns their indices."""
    displacements: dict[str, Any] = {}
    for weight, target in zip(weights, primitive.pop("targets", ()), strict=False):
        for name, index in target.items():
            if not weight or name not in primitive["attributes"] or not name.startswith(MORPHED_ATTRIBUTES):
                continue
            values = document.read_accessor(index)
            if name in displacements and displacements[name].shape != values.shape:
                raise InputError(f"the morph targets of {name} have shapes {displacements[name].shape}, {values.shape}")
            displacements[name] = displacements.get(name, 0) + weight * values.astype(np.float32)
    accessors = document.content["accessors"]
    accessor_indices = {}
    for name, values in displacements.items():
        if not 2 <= values.shape[1] <= 4:
            raise InputError(f"a morph target of {name} has {values.shape[1]} components, expected 2 to 4")
        accessor_indices[name] = len(accessors)
        buffer_view_index = document.add_buffer_view(values)
        accessors.append(
            UNUSED_ACCESSOR | {"bufferView": buffer_view_index, "count": len(values), "type": f"VEC{values.shape[1]}"}
        )
    return accessor_indices


def _prepare_accessors(document: GltfDocument) -> None:
    """Empties the accessors that no mesh uses, checks the size of the others, and makes the sparse ones dense."""
    used_indices = set()
    for mesh in document.content["meshes"]:
        for primitive in mesh["primitives"]:
            used_indices |= {*primitive["attributes"].values()}
            used_indices |= {*primitive["extensions"][DECODE_EXTENSION]["displacement_accessors"].values()}
            if "indices" in primitive:
                used_indices.add(primitive["indices"])
    # trimesh copies every buffer view and every accessor.
    buffer_views = document.content.setdefault("bufferViews", [])
    view_bytes = sum(len(document.slice_buffer(buffer_view)) for buffer_view in buffer_views)
    document.check_decoded_size(view_bytes + document.count_accessor_bytes(used_indices))
    accessors = document.content.setdefault("accessors", [])
    for index, accessor in enumerate(accessors):
        if index not in used_indices:
            accessors[index] = UNUSED_ACCESSOR
        elif "sparse" in accessor:
            buffer_view_index = document.add_buffer_view(document.read_accessor(index, normalize=False))
            accessor |= {"bufferView": buffer_view_index, "byteOffset": 0}


@register_handler(DECODE_EXTENSION, scope="primitive_preprocess")
def _decode_attributes(context: Any) -> None:
    """Replaces a primitive's attributes with its decoded positions, colors and UVs. Runs after Draco decoding."""
    decode_spec = context["data"]
    accessors = context["accessors"]
    primitive = context["primitive"]
    attributes = {name: accessors[index] for name, index in primitive["attributes"].items()}
    for name in decode_spec["normalized_attributes"]:
        attributes[name] = dequantize_values(attributes[name])
    for name, index in decode_spec["displacement_accessors"].items():
        attributes[name] = attributes[name] + accessors[index]
    decoded = {name: attributes[name] for name in ("POSITION", "NORMAL", "COLOR_0") if name in attributes}
    uvs = attributes.get(decode_spec["uv_attribute"], attributes.get("TEXCOORD_0"))
    if uvs is not None:
        decoded["TEXCOORD_0"] = _transform_uvs(uvs, decode_spec["uv_transform"])
    if "joint_matrices" in decode_spec and "JOINTS_0" in attributes:
        joint_matrices = np.array(decode_spec["joint_matrices"])
        decoded["POSITION"] = _apply_linear_blend_skinning(attributes, joint_matrices)
        if "NORMAL" in attributes:
            joint_matrices[:, :3, 3] = 0
            decoded["NORMAL"] = _apply_linear_blend_skinning(
                attributes | {"POSITION": decoded["NORMAL"]}, joint_matrices
            )
    first_index = decode_spec["first_output_accessor"]
    primitive["attributes"] = {name: index for index, name in enumerate(decoded, first_index)}
    accessors[first_index : first_index + len(decoded)] = decoded.values()
    decode_spec["is_decoded"] = True


@register_handler(DECODE_EXTENSION, scope="primitive")
def _attach_decode_spec(context: Any) -> None:
    """Stores the decode spec in the mesh's metadata, where `load_gltf` checks it. trimesh only logs handler errors."""
    context["mesh_kwargs"]["metadata"][DECODE_EXTENSION] = context["data"]


def _transform_uvs(uvs: Float[np.ndarray, "vertices 2"], uv_transform: JsonObject) -> Float[np.ndarray, "vertices 2"]:
    """Returns `uvs` after the scale, rotation and offset of the KHR_texture_transform `uv_transform`."""
    angle = uv_transform.get("rotation", 0)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    scaled_uvs = uvs * np.array(uv_transform.get("scale", 1.0))
    return scaled_uvs @ rotation + uv_transform.get("offset", 0)


def _apply_linear_blend_skinning(
    attributes: dict[str, np.ndarray], joint_matrices: Float[np.ndarray, "joints 4 4"]
) -> Float[np.ndarray, "vertices 3"]:
    """Returns the POSITION of `attributes`, skinned by JOINTS_n and WEIGHTS_n. Unweighted vertices follow joint 0."""
    set_suffixes = [name.removeprefix("JOINTS") for name in attributes if name.startswith("JOINTS_")]
    joint_indices = np.hstack([attributes["JOINTS" + suffix] for suffix in set_suffixes])
    joint_weights = np.hstack([attributes["WEIGHTS" + suffix] for suffix in set_suffixes])
    weight_sums = joint_weights.sum(1, dtype=float)[:, None, None]
    weighted_matrices = sum(
        joint_matrices[indices] * weights[:, None, None]
        for indices, weights in zip(joint_indices.T, joint_weights.T, strict=True)
    )
    skin_matrices = np.where(weight_sums > 0, weighted_matrices / weight_sums.clip(1e-9), joint_matrices[0])
    return np.einsum("vij,vj->vi", skin_matrices[:, :3, :3], attributes["POSITION"]) + skin_matrices[:, :3, 3]
