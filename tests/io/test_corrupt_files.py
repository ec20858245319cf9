"""Seeded property tests: a truncated or altered file gives data or an `InputError`, quickly and in little memory.

Set `AXOLOTL_FUZZ_CASES` to try more than the default number of alterations of each file.
"""

import io
import json
import pickle
import struct
import zipfile
from functools import partial

import meshopt
import numpy as np
import pytest
from PIL import Image

from axolotl_jax.errors import InputError
from axolotl_jax.io.capture_reader import read
from axolotl_jax.io.intrinsics import read_calibration
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.referenced_files import list_mesh_files
from axolotl_jax.weights.torch_reader import open_tensors

# A concave pentagon and the apex of a pyramid.
VERTICES = np.float32([[0, 0, 0], [2, 0, 0], [2, 2, 0], [1, 1, 0], [0, 2, 0], [1, 0, 3]])
VERTEX_LINES = [b"%g %g %g\n" % tuple(vertex) for vertex in VERTICES]
PLY_HEADER = (
    b"ply\nformat %s 1.0\nelement vertex 6\nproperty float x\nproperty float y\nproperty float z\n"
    b"element face 2\nproperty list uchar int vertex_indices\nend_header\n"
)
TEXT_FACES = b"5 0 1 2 3 4\n3 0 1 5\n"


def read_valid_mesh(path):
    list_mesh_files(path)
    assert np.isfinite(read_mesh(path).triangles).all()


def read_valid_capture(path):
    assert all(np.isfinite(view.camera.poses).all() for view in read(path).views)


MESH_CONTENTS = {
    "mesh.obj": b"mtllib a.mtl\nv "
    + b"v ".join(VERTEX_LINES)
    + b"vt 0 1\nusemtl a\nf 1/1 2/1 3/1 4/1 5/1\nf -6/1 -5/1 -1/1\n",
    "mesh.off": b"OFF\n6 2 0\n" + b"".join(VERTEX_LINES) + TEXT_FACES,
    "ascii.ply": PLY_HEADER % b"ascii" + b"".join(VERTEX_LINES) + TEXT_FACES,
    "binary.ply": PLY_HEADER % b"binary_little_endian"
    + VERTICES.tobytes()
    + struct.pack("<B5iB3i", 5, 0, 1, 2, 3, 4, 3, 0, 1, 5),
}


@pytest.mark.parametrize("name", MESH_CONTENTS)
def test_read_mesh_handles_altered_file(tmp_path, name, assert_alterations_are_handled):
    path = tmp_path / name
    assert_alterations_are_handled(MESH_CONTENTS[name], path.write_bytes, partial(read_valid_mesh, path))


def make_gltf_chunks():
    """Returns the JSON and the buffer of an indexed mesh with meshopt, a sparse morph target and a skin."""
    parts = [
        meshopt.encode_gltf_buffer(VERTICES, "ATTRIBUTES"),
        np.uint16([0, 1, 5, 1, 2, 5]).tobytes(),
        np.float32([0, 1, 0]).tobytes(),
        bytes(24),
        np.eye(4, dtype=np.float32).tobytes(),
    ]
    offsets = np.cumsum([0, *map(len, parts)]).tolist()
    views = [{"buffer": 0, "byteOffset": offsets[index], "byteLength": len(part)} for index, part in enumerate(parts)]
    compression = views[0] | {"byteStride": 12, "count": 6, "mode": "ATTRIBUTES"}
    views[0] = {"buffer": 0, "byteLength": 72, "extensions": {"EXT_meshopt_compression": compression}}
    sparse = {"count": 1, "indices": {"bufferView": 1, "componentType": 5123}, "values": {"bufferView": 2}}
    attributes = {"POSITION": 0, "JOINTS_0": 3, "WEIGHTS_0": 3}
    document = {
        "buffers": [{}],
        "bufferViews": views,
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "count": 6, "type": "VEC3"},
            {"bufferView": 1, "componentType": 5123, "count": 6, "type": "SCALAR"},
            {"sparse": sparse, "componentType": 5126, "count": 6, "type": "VEC3"},
            {"bufferView": 3, "componentType": 5121, "count": 6, "type": "VEC4"},
            {"bufferView": 4, "componentType": 5126, "count": 1, "type": "MAT4"},
        ],
        "meshes": [{"primitives": [{"attributes": attributes, "indices": 1, "mode": 4, "targets": [{"POSITION": 2}]}]}],
        "nodes": [{"children": [1, 2], "rotation": [0, 0, 0, 1]}, {"mesh": 0, "weights": [1]}, {"mesh": 0, "skin": 0}],
        "skins": [{"joints": [0], "inverseBindMatrices": 4}],
        "scenes": [{"nodes": [0]}],
    }
    return {"json": json.dumps(document).encode(), "buffer": b"".join(parts)}


def encode_glb(chunks):
    json_chunk = struct.pack("<I4s", len(chunks["json"]), b"JSON") + chunks["json"]
    body = json_chunk + struct.pack("<I4s", len(chunks["buffer"]), b"BIN") + chunks["buffer"]
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


@pytest.mark.parametrize("part", ["json", "buffer", "container"])
def test_read_mesh_handles_altered_glb(tmp_path, part, assert_alterations_are_handled):
    path = tmp_path / "mesh.glb"
    chunks = make_gltf_chunks()

    def write_part(content):
        path.write_bytes(content if part == "container" else encode_glb(chunks | {part: content}))

    assert_alterations_are_handled(chunks.get(part, encode_glb(chunks)), write_part, partial(read_valid_mesh, path))


CAPTURE_CONTENTS = {
    "colmap_text": {
        "cameras.txt": b"1 SIMPLE_RADIAL 8 6 10 4 3 0.1\n",
        "images.txt": b"1 1 0 0 0 0 0 2 1 0.png\n1.5 2.5 1\n",
        "points3D.txt": b"1 0.5 1 2 0 0 0 0.1 1 0\n",
    },
    "colmap_binary": {
        "cameras.bin": struct.pack("<QIiQQ4d", 1, 1, 2, 8, 6, 10, 4, 3, 0.1),
        "images.bin": struct.pack("<QI7dI6sQ24x", 1, 1, 1, 0, 0, 0, 0, 0, 2, 1, b"0.png", 1),
        "points3D.bin": struct.pack("<QQ3d3xdQ8x", 1, 1, 0.5, 1, 2, 0.1, 1),
    },
    "nerfstudio": {
        "transforms.json": b'{"w": 8, "h": 6, "x_fov": 50, "cx": 4, "k1": 0.1, "integer_depth_scale": 0.001, "frames": '
        b'[{"file_path": "images/0", "transform_matrix": [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 2], [0, 0, 0, 1]]}]}'
    },
}


@pytest.mark.parametrize("file_format", CAPTURE_CONTENTS)
def test_read_handles_altered_camera_files(tmp_path, file_format, assert_alterations_are_handled):
    (tmp_path / "images").mkdir()
    Image.new("RGB", (8, 6)).save(tmp_path / "images/0.png")
    for name, content in CAPTURE_CONTENTS[file_format].items():
        (tmp_path / name).write_bytes(content)
    for name, content in CAPTURE_CONTENTS[file_format].items():
        assert_alterations_are_handled(content, (tmp_path / name).write_bytes, partial(read_valid_capture, tmp_path))


def test_read_calibration_handles_altered_file(tmp_path, assert_alterations_are_handled):
    path = tmp_path / "scene_camera.json"
    content = b'{"3": {"cam_K": [10, 0, 4, 0, 10, 3, 0, 0, 1], "depth_scale": 0.1, "width": 8, "height": 6}}'
    assert_alterations_are_handled(content, path.write_bytes, partial(read_calibration, path, [(8, 6)], "03.png"))


# {"a": {"b": a 2×3 float tensor}} in protocol 2, as `torch.save` writes it.
TORCH_PICKLE = (
    b"\x80\x02}q\x00X\x01\x00\x00\x00a}r\x01\x00\x00\x00X\x01\x00\x00\x00bctorch._utils\n_rebuild_tensor_v2\nq\x02"
    b"((X\x07\x00\x00\x00storagectorch\nFloatStorage\nX\x01\x00\x00\x000X\x03\x00\x00\x00cpuK\x06tQ"
    b"K\x00J\x02\x00\x00\x00J\x03\x00\x00\x00\x86J\x03\x00\x00\x00J\x01\x00\x00\x00\x86\x89tRss."
)


def encode_torch_archive(pickle_content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("model/data.pkl"), pickle_content)
        archive.writestr(zipfile.ZipInfo("model/data/0"), bytes(24))
    return buffer.getvalue()


@pytest.mark.parametrize("part", ["pickle", "archive"])
def test_open_tensors_handles_altered_checkpoint(tmp_path, part, assert_alterations_are_handled):
    path = tmp_path / "model.pth"

    def write_part(content):
        path.write_bytes(encode_torch_archive(content) if part == "pickle" else content)

    def read_tensors():
        assert all(tensor.read().copy().shape == tensor.shape for tensor in open_tensors(path).values())

    content = TORCH_PICKLE if part == "pickle" else encode_torch_archive(TORCH_PICKLE)
    assert_alterations_are_handled(content, write_part, read_tensors)


def make_cyclic_pickle():
    cyclic = {}
    cyclic["a"] = cyclic
    return pickle.dumps(cyclic, 2)


@pytest.mark.parametrize(
    ("pickle_content", "expected_message"),
    [
        (b"\x80\x02}r\xff\xff\xff\x0f.", "LONG_BINPUT"),
        (make_cyclic_pickle(), "32 levels"),
        (b"\x80\x02].", "holds a list"),
    ],
    ids=["memo_index", "cycle", "list"],
)
def test_open_tensors_rejects_pickle_that_is_not_a_state_dict(tmp_path, pickle_content, expected_message):
    (tmp_path / "model.pth").write_bytes(encode_torch_archive(pickle_content))
    with pytest.raises(InputError, match=expected_message):
        open_tensors(tmp_path / "model.pth")
