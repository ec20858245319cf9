from functools import partial

import laspy
import numpy as np
import pye57
import pytest
import trimesh

import axolotl_jax as ax

PCD_HEADER = (
    "VERSION .7\nFIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nCOUNT 1 1 1\nWIDTH {point_count}\nHEIGHT 1\n"
    "VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {point_count}\nDATA {encoding}\n"
)


def encode_ply(columns, encoding="binary_big_endian", declared_count=None):
    """Returns a PLY file with one vertex property for each of `columns`, and no faces."""
    table = np.column_stack(list(columns.values()))
    header = f"ply\nformat {encoding} 1.0\ncomment café\nelement vertex {declared_count or len(table)}\n"
    header += "".join(f"property double {name}\n" for name in columns) + "element face 0\nend_header\n"
    if encoding == "ascii":
        body = "".join(" ".join(map(repr, row)) + "\r\n" for row in table.tolist()).encode()
    else:
        body = table.astype(">f8").tobytes()
    return header.encode("latin-1") + body


def to_xyz_columns(points):
    return dict(zip("xyz", points.T, strict=True))


def to_quoted_csv_rows(points):
    return [",".join(f'"{cell}"' for cell in (index, *point)) for index, point in enumerate(points)]


@pytest.fixture
def points(rng):
    """20 points with georeferenced coordinates, which float32 cannot represent."""
    return (rng.normal(size=(20, 3)) + np.array([4e5, -5e6, 30])).round(3)


@pytest.fixture
def cloud_paths(points, tmp_path):
    """Files that store `points` in each supported format."""
    np.save(tmp_path / "a.npy", points)
    np.savetxt(tmp_path / "a.xyz", np.hstack([points, points]))
    np.savetxt(tmp_path / "a.pts", points, header="20", comments="")
    np.savetxt(
        tmp_path / "a.csv",
        points[:, [2, 2, 0, 1]],
        delimiter=",",
        header="Point ID,Z (m),Easting,y",
        comments="",
        encoding="utf-8-sig",
    )
    columns = {"z": points[:, 2], "nx": points[:, 0], "x": points[:, 0], "y": points[:, 1]}
    (tmp_path / "a.PLY").write_bytes(encode_ply(columns))
    (tmp_path / "text.ply").write_bytes(encode_ply(columns, "ascii"))
    binary_header = PCD_HEADER.format(point_count=21, encoding="binary")
    (tmp_path / "a.pcd").write_bytes(binary_header.encode() + np.vstack([points, [np.nan] * 3]).tobytes())
    ascii_header = PCD_HEADER.format(point_count=20, encoding="ascii")
    np.savetxt(tmp_path / "text.pcd", points, header=ascii_header.strip(), comments="")
    las_data = laspy.create()
    las_data.header.offsets = points[0]
    las_data.header.scales = [0.001] * 3
    las_data.x, las_data.y, las_data.z = points.T
    for name in ("a.las", "a.laz"):
        las_data.write(tmp_path / name)
    return sorted(tmp_path.iterdir())


def test_read_preserves_georeferenced_coordinates(points, cloud_paths):
    for path in cloud_paths:
        np.testing.assert_allclose(ax.read(path).points, points, rtol=0, atol=1e-6, err_msg=path.name)


def test_read_rejects_truncated_file(cloud_paths):
    for path in cloud_paths:
        if path.suffix not in (".xyz", ".csv", ".pts"):
            path.write_bytes(path.read_bytes()[:-96])
            with pytest.raises(ax.InputError, match=path.name):
                ax.read(path)


def test_read_handles_altered_point_cloud(cloud_paths, assert_alterations_are_handled):
    for path in cloud_paths:
        if path.name in ("a.csv", "a.laz", "a.pcd", "text.ply"):
            assert_alterations_are_handled(path.read_bytes(), path.write_bytes, partial(ax.read, path))


def test_read_pcd_accepts_old_header_padding_and_blank_depths(points, tmp_path):
    path = tmp_path / "a.pcd"
    rows = np.vstack([points, [1, 2, np.nan]])
    header = "# .PCD v.5\nVERSION .5\nFIELDS X Y Z\nSIZE 8 8 8\nTYPE F F F\nPOINTS 21\nDATA ascii"
    np.savetxt(path, rows, delimiter=" \t ", header=header, comments="")
    np.testing.assert_array_equal(ax.read(path).points, points)


def test_read_e57_applies_pose_of_each_scan(rng, tmp_path):
    local_points = rng.normal(size=(10, 3))
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        columns = {f"cartesian{axis}": column.copy() for axis, column in zip("XYZ", local_points.T, strict=True)}
        file.write_scan_raw(columns)
        file.write_scan_raw(columns, rotation=np.array([0.0, 0, 0, 1]), translation=np.array([4e5, 0, 0]))
    capture = ax.read(tmp_path / "a.e57")
    expected = np.vstack([local_points, local_points * [-1, -1, 1] + [4e5, 0, 0]])
    np.testing.assert_allclose(capture.points, expected, rtol=0, atol=1e-6)
    assert capture.up == "+z"


def test_read_las_rejects_excessive_record_count(cloud_paths, tmp_path):
    content = (tmp_path / "a.las").read_bytes()
    (tmp_path / "a.las").write_bytes(content[:100] + b"\xff" * 4 + content[104:])
    with pytest.raises(ax.InputError, match="4,294,967,295 variable-length records"):
        ax.read(tmp_path / "a.las")


def test_read_splat_omits_transparent_and_oversized_gaussians(points, tmp_path):
    indices = np.arange(20)
    columns = to_xyz_columns(points) | {
        "opacity": np.where(indices < 3, -4.0, 2),
        "rot_0": indices + 1,
        "scale_0": np.full(20, -5),
        "scale_1": np.where(indices > 17, 1, -6),
    }
    (tmp_path / "a.ply").write_bytes(encode_ply(columns))
    np.testing.assert_array_equal(ax.read(tmp_path / "a.ply").points, points[3:18])


def test_read_rejects_excessive_point_count_in_header(points, tmp_path):
    (tmp_path / "a.ply").write_bytes(encode_ply(to_xyz_columns(points), declared_count=10**9))
    (tmp_path / "a.pcd").write_text(PCD_HEADER.format(point_count=10**9, encoding="binary"))
    for path in tmp_path.iterdir():
        with pytest.raises(ax.InputError, match="exceeds the limit"):
            ax.read(path)


def test_read_does_not_unpickle_object_arrays(tmp_path):
    marker_path = tmp_path / "unpickled"

    class MarkerWriter:
        def __reduce__(self):
            return marker_path.touch, ()

    np.save(tmp_path / "a.npy", np.array([MarkerWriter()]))
    np.savez(tmp_path / "a.npz", depth=np.array([MarkerWriter()]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ax.InputError):
            ax.read(tmp_path / name)
    assert not marker_path.exists()


def test_read_samples_surface_of_partial_mesh(tmp_path):
    sphere = trimesh.creation.icosphere(3)
    sphere.submesh([sphere.triangles_center[:, 0] > 0], append=True).export(tmp_path / "hemisphere.ply")
    samples = ax.read(tmp_path / "hemisphere.ply").points
    np.testing.assert_allclose(np.linalg.norm(samples, axis=1), 1, atol=0.01)
    assert samples[:, 0].min() > -0.1


def test_read_csv_skips_units_row_and_empty_row(rng, tmp_path):
    expected = rng.normal(size=(30, 3)).round(3)
    path = tmp_path / "a.csv"
    path.write_text("\n".join(['"id","x","y","z"', ",m,m,m", *to_quoted_csv_rows(expected), ",,,"]))
    np.testing.assert_allclose(ax.read(path).points, expected)


def test_read_csv_reports_non_numeric_first_row(points, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("\n".join(["id,x,y,z", "7,n/a,1.5,2", *to_quoted_csv_rows(points)]))
    with pytest.raises(ax.InputError, match="7,n/a"):
        ax.read(path)
