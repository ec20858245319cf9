import base64
import json

import meshopt
import numpy as np
import pytest
import trimesh
from PIL import Image

from axolotl_jax.errors import InputError
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.path_resolution import AssetResolver
from axolotl_jax.io.referenced_files import list_mesh_files

TRIANGLE = np.array([[0, 0, 0], [1, 0, 0], [0, 1, -1]], np.float32)
COMPONENT_TYPES = {"int16": 5122, "uint8": 5121, "uint16": 5123, "float32": 5126}
TRIANGLE_FAN_MODE = 6


def to_data_uri(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


def make_document(arrays, attributes, normalized_indices=(), **overrides):
    """Returns a glTF document of one primitive, with a buffer, a buffer view and an accessor for each of `arrays`."""
    primitive = {"attributes": attributes}
    if "materials" in overrides:
        primitive["material"] = 0
    return {
        "asset": {"version": "2.0"},
        "buffers": [{"uri": to_data_uri(array.tobytes())} for array in arrays],
        "bufferViews": [{"buffer": index, "byteLength": array.nbytes} for index, array in enumerate(arrays)],
        "accessors": [
            {
                "bufferView": index,
                "count": len(array),
                "componentType": COMPONENT_TYPES[array.dtype.name],
                "type": "MAT4" if array.ndim == 3 else f"VEC{array.shape[1]}",
                "normalized": index in normalized_indices,
            }
            for index, array in enumerate(arrays)
        ],
        "meshes": [{"primitives": [primitive]}],
        "nodes": [{"mesh": 0}],
        "scenes": [{"nodes": [0]}],
    } | overrides


def write_gltf(directory, document):
    path = directory / "mesh.gltf"
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def draco_box_content():
    return trimesh.creation.box([1, 2, 3]).export(file_type="glb", extension_draco=True)


@pytest.fixture
def textured_gltf_path(tmp_path):
    """A triangle whose texture, "base color.png", has a transform and uses TEXCOORD_1. The image is not written."""
    extensions = {"KHR_texture_transform": {"scale": [0.5, 0.25], "offset": [0.5, 0]}}
    texture_info = {"index": 0, "texCoord": 1, "extensions": extensions}
    document = make_document(
        [TRIANGLE, np.zeros((3, 2), np.float32), (TRIANGLE[:, :2] * 65535).astype(np.uint16)],
        {"POSITION": 0, "TEXCOORD_0": 1, "TEXCOORD_1": 2},
        normalized_indices=[2],
        materials=[{"pbrMetallicRoughness": {"baseColorTexture": texture_info}}],
        textures=[{"source": 0}],
        images=[{"uri": "base%20color.png"}],
    )
    return write_gltf(tmp_path, document)


def test_read_mesh_applies_node_transforms(tmp_path):
    scene = trimesh.Scene()
    for x in (0, 10):
        scene.add_geometry(trimesh.creation.box(), transform=trimesh.transformations.translation_matrix([x, 0, 0]))
    scene.export(tmp_path / "boxes.glb")
    assert np.ptp(read_mesh(tmp_path / "boxes.glb").triangles[..., 0]) == 11


def test_read_mesh_decodes_triangle_fan(tmp_path):
    vertices = np.vstack([TRIANGLE, np.float32([[-1, 1, 0]])])
    document = make_document([vertices], {"POSITION": 0})
    document["meshes"][0]["primitives"][0]["mode"] = TRIANGLE_FAN_MODE
    actual = read_mesh(write_gltf(tmp_path, document)).triangles
    expected = vertices[[[0, 1, 2], [0, 2, 3]]]
    np.testing.assert_allclose(trimesh.triangles.cross(actual), trimesh.triangles.cross(expected))


def test_read_mesh_decodes_meshopt_quantized_positions(tmp_path):
    quantized = (TRIANGLE * 32767).astype(np.int16)
    document = make_document(
        [quantized], {"POSITION": 0}, normalized_indices=[0], nodes=[{"mesh": 0, "translation": [5, 0, 0]}]
    )
    compressed = meshopt.encode_gltf_buffer(np.pad(quantized, ((0, 0), (0, 1))), "ATTRIBUTES")
    extension = {"buffer": 1, "byteLength": len(compressed), "byteStride": 8, "count": 3, "mode": "ATTRIBUTES"}
    document["buffers"] = [
        {"extensions": {"EXT_meshopt_compression": {"fallback": True}}},
        {"uri": to_data_uri(compressed)},
    ]
    document["bufferViews"][0] |= {
        "byteLength": 24,
        "byteStride": 8,
        "extensions": {"EXT_meshopt_compression": extension},
    }
    actual = read_mesh(write_gltf(tmp_path, document)).triangles[0]
    np.testing.assert_allclose(actual, TRIANGLE + np.array([5, 0, 0]))


def test_read_mesh_decodes_draco(draco_box_content, tmp_path):
    (tmp_path / "box.glb").write_bytes(draco_box_content)
    np.testing.assert_allclose(np.ptp(read_mesh(tmp_path / "box.glb").triangles, (0, 1)), [1, 2, 3], atol=1e-3)


def test_read_mesh_rejects_corrupt_draco_stream(draco_box_content, tmp_path):
    (tmp_path / "box.glb").write_bytes(draco_box_content.replace(b"DRACO", b"xxxxx"))
    with pytest.raises(InputError, match="corrupt attributes"):
        read_mesh(tmp_path / "box.glb")


def test_read_mesh_applies_skinning_instead_of_node_transform(tmp_path):
    joint_indices = np.array([[0, 1, 0, 0]] * 3, np.uint8)
    joint_weights = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0.5, 0, 0]], np.float32)
    inverse_bind_matrices = np.float32([np.eye(4), trimesh.transformations.translation_matrix([0, -1, 0]).T])
    document = make_document(
        [TRIANGLE, joint_indices, joint_weights, inverse_bind_matrices],
        {"POSITION": 0, "JOINTS_0": 1, "WEIGHTS_0": 2},
        nodes=[
            {"mesh": 0, "skin": 0, "scale": [100, 100, 100]},
            {"translation": [1, 0, 0], "children": [2]},
            {"translation": [0, 3, 0]},
        ],
        skins=[{"joints": [1, 2], "inverseBindMatrices": 3}],
        scenes=[{"nodes": [0, 1]}],
    )
    actual = read_mesh(write_gltf(tmp_path, document)).triangles
    np.testing.assert_allclose(actual, [TRIANGLE + np.array([[1, 0, 0], [1, 2, 0], [1, 1, 0]])])


def test_read_mesh_records_missing_texture(textured_gltf_path):
    resolver = AssetResolver(textured_gltf_path)
    read_mesh(textured_gltf_path, resolver)
    assert resolver.missing_names


def test_read_mesh_applies_texture_transform_to_selected_uv_set(textured_gltf_path, tmp_path):
    Image.new("RGB", (2, 2), "red").save(tmp_path / "base color.png")
    resolver = AssetResolver(textured_gltf_path)
    mesh = read_mesh(textured_gltf_path, resolver)
    assert not resolver.missing_names
    np.testing.assert_allclose(mesh.uvs[0], [[0.5, 1], [1, 1], [0.5, 0.75]])


def test_read_mesh_applies_morph_weights_of_mesh_and_node(tmp_path):
    quantized_target = np.int16([[0, 0, 32767]] * 3)
    arrays = [TRIANGLE, quantized_target, np.uint16([[2, 0]]), np.float32([[0, 4, 0]])]
    nodes = [{"mesh": 0}, {"mesh": 0, "weights": [2, 0]}]
    document = make_document(arrays, {"POSITION": 0}, normalized_indices=[1], nodes=nodes, scenes=[{"nodes": [0, 1]}])
    sparse = {"count": 1, "indices": {"bufferView": 2, "componentType": 5123}, "values": {"bufferView": 3}}
    document["accessors"].append({"count": 3, "componentType": 5126, "type": "VEC3", "sparse": sparse})
    document["meshes"][0]["weights"] = [1, 0.5]
    document["meshes"][0]["primitives"][0]["targets"] = [{"POSITION": 1}, {"POSITION": 4}]
    actual = sorted(read_mesh(write_gltf(tmp_path, document)).triangles.tolist())
    np.testing.assert_allclose(actual - TRIANGLE, [[[0, 0, 1], [0, 0, 1], [0, 2, 1]], [[0, 0, 2]] * 3])


def test_read_mesh_substitutes_sparse_positions(tmp_path):
    document = make_document([TRIANGLE, np.uint16([[1, 0]]), np.float32([[5, 0, 0]])], {"POSITION": 0})
    indices = {"bufferView": 1, "componentType": 5123}
    document["accessors"][0]["sparse"] = {"count": 1, "indices": indices, "values": {"bufferView": 2}}
    assert read_mesh(write_gltf(tmp_path, document)).triangles[0, :, 0].tolist() == [0, 5, 0]


def test_read_mesh_omits_hidden_node_and_its_children(tmp_path):
    hidden = {"mesh": 0, "children": [2], "extensions": {"KHR_node_visibility": {"visible": False}}}
    document = make_document(
        [TRIANGLE],
        {"POSITION": 0},
        nodes=[{"mesh": 0, "translation": [1, 1, 1], "children": [1]}, hidden, {"mesh": 0}],
        extensionsRequired=["KHR_node_visibility", "KHR_materials_unlit"],
    )
    np.testing.assert_allclose(read_mesh(write_gltf(tmp_path, document)).triangles, [TRIANGLE + 1])


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"extensionsRequired": ["CESIUM_RTC"]}, "requires the extension CESIUM_RTC"),
        ({"accessors": [{"componentType": 5126, "count": 3 * 10**8, "type": "VEC3"}]}, "100,000,000 exceeds"),
        ({"accessors": [{"componentType": 5126, "count": 1_500_000, "type": "VEC3"}]}, "its buffers have 36"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "its own ancestor"),
    ],
    ids=["unknown_extension", "face_limit", "accessor_without_data", "cycle"],
)
def test_read_mesh_rejects_document(tmp_path, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_mesh(write_gltf(tmp_path, make_document([TRIANGLE], {"POSITION": 0}, **overrides)))


def test_read_mesh_counts_faces_of_all_instances_before_loading(tmp_path, monkeypatch):
    monkeypatch.delattr(trimesh, "load_scene")
    nodes = {"nodes": [{"mesh": 0}] * 2000, "scenes": [{"nodes": list(range(2000))}]}
    document = make_document([np.tile(TRIANGLE, (30_000, 1))], {"POSITION": 0}, **nodes)
    with pytest.raises(InputError, match="face count 60,000,000 exceeds"):
        read_mesh(write_gltf(tmp_path, document))


def test_list_mesh_files_includes_gltf_texture(textured_gltf_path, tmp_path):
    (tmp_path / "base color.png").touch()
    assert list_mesh_files(textured_gltf_path) == [textured_gltf_path, tmp_path / "base color.png"]
