"""Renders the figures of the application pages, by running the documented commands on scenes of the demo mesh.

python -m benchmarks.pictures docs/images      # requires the `test` and `photo` extras, and Chromium
"""

import shlex
import shutil
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import trimesh
from PIL import Image, ImageDraw
from playwright.sync_api import sync_playwright

import axolotl_jax as ax
from axolotl_jax import cli
from axolotl_jax.apps.demo import make_demo_capture
from axolotl_jax.apps.demo_mesh import make_demo_mesh
from axolotl_jax.apps.viewer import ViewerSession, serve_viewer
from axolotl_jax.geometry.cameras import look_at
from axolotl_jax.mesh.sampling import sample_surface
from axolotl_jax.mesh.textured_mesh import TexturedMesh
from axolotl_jax.rendering import render_mesh

COMMANDS_BEFORE_PAINTING = (
    "demo -o demo",
    "observe demo/completion.glb -o capture --views 3 --occluders 1",
    "complete capture -o toy.glb --picture colour.png",
    "edit demo/completion.glb --box -0.15 -0.3 -1 0.15 0.4 -0.5 -o edited.glb --picture editing.png",
    "render demo/completion.glb -o view.png --azimuth 90 --elevation 5",
)
COMMANDS_AFTER_PAINTING = (
    "edit demo/completion.glb --view painted.png --camera view.json -o finned.glb --picture painting.png",
    "photo table.png --click 330 250 --size 0.2 -o toy.glb --picture photo.png",
    "complete scene.ply --box -1 -0.6 -1.2 1 0.8 1.2 -o toy.glb --picture splat.png",
    "physics demo/completion.glb -o toy --size 0.2 --density 1100",
)
# The path of each figure in the working directory, by its file name in the documentation.
FIGURE_PATHS = {
    "demo.png": "demo/completion.png",
    "colour.png": "colour.png",
    "editing.png": "editing.png",
    "painting.png": "painting.png",
    "photo.png": "photo.png",
    "splat.png": "splat.png",
    "physics.png": "toy/object.png",
    "viewer.png": "viewer.png",
}
PALETTE_SIZE = 192
# Surface samples, of which those that face the capture direction become Gaussians.
SPLAT_CANDIDATE_COUNT = 480_000
# The spherical harmonic basis function of degree 0.
SH_C0 = 0.28209479
BROWSER_TIMEOUT_MS = 120_000
RENDER_DELAY_MS = 6000


def make_table_scene() -> TexturedMesh:
    """Returns the demo mesh on a table of planks in two alternating colors."""
    demo_mesh = make_demo_mesh()
    plank_y = demo_mesh.triangles[..., 1].min() - 0.01
    planks = []
    for index, plank_x in enumerate(np.arange(-3, 3.1, 0.5)):
        triangles = trimesh.creation.box([0.5, 0.02, 6]).triangles + np.array([plank_x, plank_y, 0])
        color = np.array([0.6, 0.45, 0.3]) + index % 2 * 0.08
        planks.append(TexturedMesh.from_triangles(triangles, tuple(color)))
    return TexturedMesh.concatenate([demo_mesh, *planks])


def write_photo(path: str, scene: TexturedMesh) -> None:
    """Writes a 640×480 render of `scene` to `path`."""
    camera = look_at(np.array([[2.0, 1.6, 1.9]]), np.zeros((1, 3)), 640)
    camera = replace(camera, intrinsics=np.array([[520.0, 520, 320, 240]]))
    Image.fromarray(render_mesh(scene, camera, 640).images[0, :480]).save(path)


def write_gaussian_splats(path: str, scene: TexturedMesh) -> None:
    """Writes `scene` to the PLY file `path` as Gaussian splats, as if it had been captured from one side."""
    points, normals, face_indices = sample_surface(np.random.default_rng(0), scene.triangles, SPLAT_CANDIDATE_COUNT)
    keep_mask = (normals @ [0.7, 0.6, 0.4] > 0) & (abs(points) < 2).all(1)
    centers = points[keep_mask]
    sh_coefficients = (scene.sample_colors(face_indices[keep_mask], centers) - 0.5) / SH_C0
    log_scales = np.full((len(centers), 3), np.log(0.008))
    opacity_logits = np.full(len(centers), 3)
    quaternions = np.tile([1, 0, 0, 0], (len(centers), 1))
    rows = np.column_stack([centers, sh_coefficients, log_scales, opacity_logits, quaternions])

    property_names = ["x", "y", "z"]
    property_names += [f"f_dc_{index}" for index in range(3)]
    property_names += [f"scale_{index}" for index in range(3)]
    property_names += ["opacity"]
    property_names += [f"rot_{index}" for index in range(4)]
    header_lines = ["ply", "format ascii 1.0", f"element vertex {len(rows)}"]
    header_lines += [f"property float {name}" for name in property_names]
    np.savetxt(path, rows, "%.5f", header="\n".join([*header_lines, "end_header"]), comments="")


def paint_fin(view_path: str, output_path: str) -> None:
    """Draws a triangular fin on the image at `view_path`, and writes the result to `output_path`."""
    with Image.open(view_path) as image:
        ImageDraw.Draw(image).polygon([(215, 240), (275, 150), (310, 240)], (220, 80, 110))
        image.save(output_path)


def write_viewer_screenshot(path: str) -> None:
    """Completes the demo capture in the viewer, and writes a screenshot of it to `path`."""
    session = ViewerSession("axolotl", make_demo_capture(), ax.load(), None, None)
    with serve_viewer(session, 0) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"]
        )
        page = browser.new_page(viewport={"width": 1000, "height": 680})
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        page.goto(url)
        page.get_by_role("button", name="Complete").click()
        page.get_by_text("Seed 0:").wait_for()
        page.get_by_label("Color", exact=True).first.click()
        page.get_by_role("option", name="Observed and generated").click()
        # Hide the notification about software rendering.
        page.add_style_tag(content="[role=alert] { display: none }")
        page.wait_for_timeout(RENDER_DELAY_MS)
        page.screenshot(path=path)


def run_commands(commands: tuple[str, ...]) -> None:
    """Runs each of the `axolotl` `commands` in this process."""
    for command in commands:
        exit_status = cli.main(shlex.split(command))
        assert exit_status == 0, command


def main(output_directory: Path) -> None:
    """Writes the figures of `FIGURE_PATHS` to `output_directory`, which must be an absolute path."""
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        scene = make_table_scene()
        write_photo("table.png", scene)
        write_gaussian_splats("scene.ply", scene)
        run_commands(COMMANDS_BEFORE_PAINTING)
        paint_fin("view.png", "painted.png")
        run_commands(COMMANDS_AFTER_PAINTING)
        write_viewer_screenshot("viewer.png")
        for file_name, figure_path in FIGURE_PATHS.items():
            figure = Image.open(figure_path).convert("RGB").quantize(PALETTE_SIZE)
            figure.save(output_directory / file_name, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
