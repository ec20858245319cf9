"""Reading irregular OBJ and PLY files, and writing meshes with large coordinates."""

import struct

import numpy as np
import pytest
import trimesh
from PIL import Image

from axolotl_jax.errors import InputError, InsufficientMemoryError
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.mesh_writer import write_mesh

# A U shape of area 7.
CONCAVE_POLYGON = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]


def compute_area(mesh):
    return trimesh.triangles.area(mesh.triangles).sum()


@pytest.fixture
def mixed_polygon_ply_content():
    """A binary PLY file with a triangle of area 4.5 and a quadrilateral of area 2."""
    header = (
        "ply\nformat binary_little_endian 1.0\nelement vertex 8\nproperty float x\nproperty float y\nproperty float z\n"
        "element face 2\nproperty list uchar uint vertex_indices\nend_header\n"
    )
    vertices = np.pad(np.float32(CONCAVE_POLYGON), ((0, 0), (0, 1)))
    faces = struct.pack("<B3IB4I", 3, 0, 1, 2, 4, 4, 3, 6, 5)
    return header.encode() + vertices.tobytes() + faces


def test_read_obj_triangulates_concave_polygons_with_relative_indices(tmp_path):
    def format_polygon(z):
        vertex_lines = "".join(f"v\t{x}  {y} {z}\r\n" for x, y in CONCAVE_POLYGON)
        return vertex_lines + "  f -8 -7 -6 -5 \\\r\n-4 -3 -2 -1 # a comment\r\n"

    path = tmp_path / "concave.obj"
    path.write_text("\ufeff" + format_polygon(0) + format_polygon(1), encoding="utf-8")
    mesh = read_mesh(path)
    assert compute_area(mesh) == pytest.approx(14)
    assert set(mesh.triangles[..., 2].ravel()) == {0, 1}


@pytest.mark.parametrize(
    ("vertex_color", "expected_color"), [("", [0, 0, 1]), (" 1 0 0", [1, 0, 0])], ids=["material", "vertex"]
)
def test_read_obj_preserves_color_with_unused_uvs(tmp_path, vertex_color, expected_color):
    (tmp_path / "a b.mtl").write_text("newmtl other\nKd 0 1 0\n")
    (tmp_path / "c.mtl").write_text("\ufeffnewmtl Material #2\nKd 0 0 1\n", encoding="utf-8")
    geometry_template = "v 0 0 0{0}\nv 1 0 0{0}\nv 0 1 0{0}\nvt 0 0\nusemtl Material #2\nf 1/1 2/1 3/1\n"
    (tmp_path / "mesh.obj").write_text("mtllib a b.mtl c.mtl\n" + geometry_template.format(vertex_color))
    mesh = read_mesh(tmp_path / "mesh.obj")
    assert not mesh.textures
    np.testing.assert_allclose(mesh.colors[0, 0], expected_color, atol=0.01)


def test_read_ply_accepts_mixed_polygons(mixed_polygon_ply_content, tmp_path):
    path = tmp_path / "mixed.ply"
    path.write_bytes(mixed_polygon_ply_content)
    assert compute_area(read_mesh(path)) == pytest.approx(4.5 + 2)


@pytest.mark.parametrize("missing_byte_count", [3, 40])
def test_read_ply_rejects_truncated_file(mixed_polygon_ply_content, tmp_path, missing_byte_count):
    path = tmp_path / "mixed.ply"
    path.write_bytes(mixed_polygon_ply_content[:-missing_byte_count])
    with pytest.raises(InputError, match=r"mixed\.ply"):
        read_mesh(path)


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply", ".stl"])
def test_write_mesh_preserves_georeferenced_coordinates(tmp_path, suffix):
    expected = trimesh.creation.icosphere(2, 0.1).apply_translation([4e5, 5e6, 30])
    path = tmp_path / f"mesh{suffix}"
    write_mesh(path, expected)
    np.testing.assert_allclose(read_mesh(path).triangles, expected.triangles, rtol=0, atol=1e-6)


def format_mesh(suffix, vertices, polygons):
    """Returns the text of an OBJ, OFF or ASCII PLY file."""
    vertex_lines = [" ".join(map(str, vertex)) for vertex in vertices]
    if suffix == ".obj":
        face_lines = ["f " + " ".join(str(index + 1) for index in polygon) for polygon in polygons]
        return "\n".join([*(f"v {line}" for line in vertex_lines), *face_lines])
    header = f"OFF\n{len(vertices)} {len(polygons)} 0"
    if suffix == ".ply":
        header = (
            f"ply\nformat ascii 1.0\nelement vertex {len(vertices)}\nproperty float x\nproperty float y\n"
            f"property float z\nelement face {len(polygons)}\nproperty list uchar int vertex_indices\nend_header"
        )
    return "\n".join([header, *vertex_lines, *(" ".join(map(str, [len(polygon), *polygon])) for polygon in polygons)])


@pytest.mark.parametrize("suffix", [".obj", ".off", ".ply"])
def test_read_mesh_triangulates_concave_polygon_with_its_winding(tmp_path, suffix):
    outline = [(1, 0), *CONCAVE_POLYGON[1:], (0, 0)]  # The first corner is collinear with its neighbors.
    path = tmp_path / f"mesh{suffix}"
    path.write_text(format_mesh(suffix, [(x, y, 0) for x, y in outline], [range(9)[::-1]]))
    normals = trimesh.triangles.cross(read_mesh(path).triangles)[:, 2]
    assert (len(normals), normals.sum(), abs(normals).sum()) == (7, -14, 14)


@pytest.mark.parametrize("suffix", [".obj", ".off", ".ply"])
def test_read_mesh_keeps_surface_closed_with_twisted_polygons(rng, tmp_path, suffix):
    path = tmp_path / f"mesh{suffix}"
    for corner_count in [4, 4, 4, 5, 6, 7, 12, 30]:
        sides = [((index + 1) % corner_count, index, corner_count) for index in range(corner_count)]
        path.write_text(format_mesh(suffix, rng.normal(size=(corner_count + 1, 3)), [range(corner_count), *sides]))
        mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(read_mesh(path).triangles))
        assert len(mesh.faces) == 2 * corner_count - 2
        assert mesh.is_watertight
        assert mesh.is_winding_consistent


@pytest.mark.parametrize("suffix", [".off", ".ply"])
@pytest.mark.parametrize("missing_character_count", [2, 8, 30])
def test_read_mesh_rejects_truncated_text(tmp_path, suffix, missing_character_count):
    path = tmp_path / f"mesh{suffix}"
    path.write_text(format_mesh(suffix, np.eye(3), [(0, 1, 2)] * 3)[:-missing_character_count])
    with pytest.raises(InputError, match="truncated"):
        read_mesh(path)


def test_read_ply_accepts_mixed_polygons_whose_mean_length_is_that_of_the_first(mixed_polygon_ply_content, tmp_path):
    content = mixed_polygon_ply_content[:-30].replace(b"face 2", b"face 3")
    path = tmp_path / "mixed.ply"
    path.write_bytes(content + struct.pack("<B4IB3IB5I", 4, 4, 3, 6, 5, 3, 0, 1, 2, 5, 0, 1, 2, 6, 7))
    assert compute_area(read_mesh(path)) == pytest.approx(2 + 4.5 + 9)


@pytest.mark.parametrize("comment", ["", "comment TextureFile absent.png\n"])
@pytest.mark.parametrize("polygon", [(0, 1, 2), (0, 1, 2, 3)])
def test_read_ply_preserves_vertex_colors_with_unused_uvs(tmp_path, comment, polygon):
    vertices = [(x, y, 0, x, y, 255, 0, 0) for x, y in [(0, 0), (1, 0), (1, 1), (0, 1)]]
    properties = "property float s\nproperty float t\nproperty uchar red\nproperty uchar green\nproperty uchar blue\n"
    path = tmp_path / "mesh.ply"
    path.write_text(
        format_mesh(".ply", vertices, [polygon]).replace("element face", f"{properties}{comment}element face")
    )
    assert (read_mesh(path).colors == [1, 0, 0]).all()


def test_read_obj_accepts_decimal_commas_and_rejects_index_zero(tmp_path):
    path = tmp_path / "mesh.obj"
    path.write_text("v 0 0 0\nv 1,5 0 0\nv 0 2,0 0\nf 1 2 3\n")
    assert compute_area(read_mesh(path)) == 1.5
    path.write_text(path.read_text().replace("f 1 2 3", "f 0 1 2"))
    with pytest.raises(InputError, match="start at 1"):
        read_mesh(path)


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii"])
def test_read_stl_rejects_truncated_file(tmp_path, file_type):
    path = tmp_path / "mesh.stl"
    trimesh.creation.box().export(path, file_type)
    content = path.read_bytes()
    # A text file may have several solids, of which the first is complete.
    path.write_bytes((content + b"\n" + content if file_type == "stl_ascii" else content)[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_mesh(path)


def test_read_mesh_rejects_texture_that_exceeds_memory(tmp_path, monkeypatch):
    Image.new("1", (3000, 3000)).save(tmp_path / "a.png")
    (tmp_path / "a.mtl").write_text("newmtl a\nmap_Kd a.png\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\nusemtl a\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n")
    monkeypatch.setattr("axolotl_jax.memory.get_available_memory_bytes", lambda: 10**7)
    with pytest.raises(InsufficientMemoryError, match="an image of 3000×3000"):
        read_mesh(tmp_path / "a.obj")
