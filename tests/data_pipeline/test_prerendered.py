"""Importing the render directories of TRELLIS and Hunyuan3D."""

import json
import zipfile

import numpy as np
import trimesh
from PIL import Image, ImageDraw
from scipy import ndimage

from axolotl_jax.data_pipeline.augmented_object import AugmentedObject
from axolotl_jax.data_pipeline.dataset import Dataset
from axolotl_jax.geometry import Frame, nearest
from axolotl_jax.geometry.cameras import back_project_depth, compute_pixel_indices

PREPARE_FLAGS = ("--config", "tiny", "--config.autoencoder=", "--workers", 0)
# An asymmetric shape with +Z up, as in Blender: a slab with a post at one corner.
SLAB = trimesh.creation.box(bounds=[[-0.5, -0.2, -0.3], [0.5, 0.2, -0.2]])
POST = trimesh.creation.box(bounds=[[0.3, 0.0, -0.3], [0.5, 0.2, 0.3]])
Z_UP_MESH = SLAB + POST
Z_UP_TO_Y_UP = trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0])


def write_render_directory(directory, rendered_mesh, stored_mesh, fields_of_view):
    """Renders `rendered_mesh` in red from OpenGL cameras, without the code under test, and saves `stored_mesh`."""
    directory.mkdir(parents=True)
    stored_mesh.export(directory / "mesh.ply")
    frames = []
    for index, field_of_view in enumerate(np.radians(fields_of_view)):
        z_axis = trimesh.unitize([np.cos(2 * index), np.sin(2 * index), 0.5])
        x_axis = trimesh.unitize(np.cross([0, 0, 1], z_axis))
        center = z_axis * 0.75**0.5 / np.sin(field_of_view / 2)
        pose = np.eye(4)
        pose[:3] = np.column_stack([x_axis, np.cross(z_axis, x_axis), z_axis, center])
        x, y, z = np.moveaxis((rendered_mesh.triangles - center) @ pose[:3, :3], -1, 0)
        image = Image.new("RGBA", (256, 256))
        for corners in 127.5 + np.stack([x, -y], -1) / -z[..., None] * 128 / np.tan(field_of_view / 2):
            ImageDraw.Draw(image).polygon(corners.ravel().tolist(), "red")
        file_name = f"{index:03}.png"
        image.save(directory / file_name)
        frames.append({"file_path": file_name, "camera_angle_x": field_of_view, "transform_matrix": pose.tolist()})
    (directory / "transforms.json").write_text(json.dumps({"frames": frames}))


def to_y_up(mesh):
    return mesh.copy().apply_transform(Z_UP_TO_Y_UP)


def test_prepare_imports_trellis_and_hunyuan_renders_into_model_frame(run_cli, tmp_path):
    input_directory = tmp_path / "source"
    trellis_directory = input_directory / "subset"
    archive_name = "raw/github/repos/someone/things.zip"
    write_render_directory(trellis_directory / "renders" / "aaa", Z_UP_MESH, Z_UP_MESH, [40] * 14)
    write_render_directory(trellis_directory / "renders" / "bbb", Z_UP_MESH, to_y_up(Z_UP_MESH), [40] * 4)
    (trellis_directory / archive_name).parent.mkdir(parents=True)
    with zipfile.ZipFile(trellis_directory / archive_name, "w") as archive:
        archive.writestr("art/ball.stl", trimesh.creation.icosphere(1).export(file_type="stl"))
        archive.writestr("art/unlisted.stl", trimesh.creation.box().export(file_type="stl"))
    rows = ["captions,sha256,local_path", '"a, b",aaa,raw/a.fbx', ",bbb,", f",ccc,{archive_name}/art/ball.stl", ",ddd,"]
    (trellis_directory / "metadata.csv").write_text("\n".join(rows))

    hunyuan_directory = input_directory / "h"
    shifted_mesh = Z_UP_MESH.copy().apply_translation([0, 0.05, 0.1])
    write_render_directory(hunyuan_directory / "render_cond", shifted_mesh, to_y_up(shifted_mesh), [10, 35, 70])
    (hunyuan_directory / "geo_data").mkdir()
    Z_UP_MESH.export(hunyuan_directory / "geo_data" / "h_watertight.obj")

    report = run_cli("prepare", input_directory, "-o", tmp_path / "dataset", *PREPARE_FLAGS)
    (skipped,) = report["skipped"]
    assert skipped["file"] == "subset/renders/bbb"
    assert "silhouettes" in skipped["reason"]
    dataset = Dataset.open(tmp_path / "dataset")
    assert [entry.file for entry in dataset.entries] == ["h", "subset/raw/a.fbx", f"subset/{archive_name}/art/ball.stl"]
    for record, expected_view_count in zip(dataset.open_records("train"), (3, 12), strict=False):
        augmented = AugmentedObject.from_record(record, Frame())
        assert len(augmented.cameras) == expected_view_count
        post_points = augmented.points[augmented.points[:, 1] > 0]
        np.testing.assert_allclose([post_points.min(0), post_points.max(0)], [[0.6, 0, -0.4], [1, 0.6, 0]], atol=0.03)
        images, depths = augmented.decode_views(np.arange(3))
        for index in range(3):
            camera = augmented.cameras[index]
            is_red = ndimage.binary_dilation((images[index, ..., 0] > 200) & (images[index, ..., 1] < 200))
            assert is_red[compute_pixel_indices(camera, augmented.points, 64, 64)[0]].all()
            depth_points = np.resize(back_project_depth(camera, depths[index]), (1024, 3)).astype(np.float32)
            assert nearest(depth_points, augmented.points)[0].max() < 0.08
