import io
import shutil
import threading
from argparse import Namespace

import numpy as np
import pytest
import trimesh
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from axolotl_jax.apps.demo import make_demo_capture
from axolotl_jax.apps.viewer import ViewerSession, serve_viewer
from axolotl_jax.apps.viewer.gui import INITIAL_BOX_CORNERS, INITIAL_CAMERA_POSITION, INITIAL_FIELD_OF_VIEW
from axolotl_jax.apps.viewer.session import COLOR_MODE_OBSERVED, COLOR_MODE_VIEWS, ViewerShape
from axolotl_jax.cli.arguments import resolve_mesh_up
from axolotl_jax.errors import InputError
from axolotl_jax.geometry.cameras import look_at, project_points
from axolotl_jax.geometry.frames import Frame, make_upright_rotation
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.io.mesh_writer import OUTPUT_SUFFIXES

NAME_WITH_HTML = "<img src=x onerror=alert(1)> & 'co'"
TIMEOUT_MILLISECONDS = 120_000


@pytest.fixture(scope="module")
def session(nano_model):
    return ViewerSession(NAME_WITH_HTML, make_demo_capture(), nano_model, None, None)


@pytest.fixture(scope="module")
def viewer_url(session):
    with serve_viewer(session, 0) as url:
        yield url


def select_option(page, label, option):
    page.get_by_label(label, exact=True).first.click()
    page.get_by_role("option", name=option).click()


def capture_viewport(page, path):
    """Waits for the scene to render, saves a screenshot to `path`, and returns its pixels left of the control panel."""
    page.wait_for_timeout(1000)
    page.screenshot(path=path)
    return np.asarray(Image.open(path).convert("RGB")).astype(int)[:, :320]


def project_to_canvas(page, point):
    """Returns the pixel coordinates of the scene `point`, for the viewer's initial camera."""
    canvas = page.locator("canvas").first.bounding_box()
    camera = look_at(np.array([INITIAL_CAMERA_POSITION]), np.zeros((1, 3)), canvas["height"])[0]
    focal_length = canvas["height"] / 2 / np.tan(INITIAL_FIELD_OF_VIEW / 2)
    intrinsics = np.array([focal_length, focal_length, canvas["width"] / 2, canvas["height"] / 2])
    return project_points(camera.replace(intrinsics=intrinsics), point)[0].tolist()


def test_serve_viewer_binds_to_loopback(viewer_url):
    assert viewer_url.startswith("http://127.0.0.1:")


@pytest.mark.parametrize("origin", ["https://example.org", "http://localhost.example.org"])
def test_serve_viewer_rejects_cross_origin_websocket(viewer_url, origin):
    websocket_url = viewer_url.replace("http", "ws")
    with pytest.raises(InvalidStatus, match="403"), connect(websocket_url, origin=origin, proxy=None):
        pass


@pytest.fixture
def box_session(session, monkeypatch):
    """`session` with one uncolored shape, "Seed 3": a box of which no vertex was observed."""
    mesh = trimesh.creation.box()
    monkeypatch.setattr(session, "shapes", {"Seed 3": ViewerShape(mesh, np.zeros(len(mesh.vertices), bool), ())})
    return session


def test_make_download_names_shape_and_omits_overlay(box_session):
    file_name, content = box_session.make_download("Seed 3", COLOR_MODE_OBSERVED, ".ply")
    assert file_name == f"{NAME_WITH_HTML}-seed-3.ply"
    assert trimesh.load_mesh(io.BytesIO(content), "ply").visual.kind is None


@pytest.mark.parametrize("offset", [0, 1e6], ids=["near_origin", "georeferenced"])
@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_make_download_stores_up_vector(box_session, monkeypatch, tmp_path, suffix, offset):
    monkeypatch.setattr(box_session, "frame", Frame(np.full(3, offset), rotation=make_upright_rotation("-z")))
    path = tmp_path / f"shape{suffix}"
    path.write_bytes(box_session.make_download("Seed 3", COLOR_MODE_VIEWS, suffix)[1])
    assert resolve_mesh_up(Namespace(mesh=path, up=None)) == ("-z", [0, 0, -1])
    assert read_mesh(path).triangles.shape == (12, 3, 3)


def test_physics_uses_up_vector_of_download(box_session, run_cli, monkeypatch, tmp_path):
    monkeypatch.setattr(box_session, "frame", Frame(rotation=make_upright_rotation("+z")))
    box_session.shapes["Seed 3"].mesh.apply_scale([1, 3, 1])
    (tmp_path / "shape.glb").write_bytes(box_session.make_download("Seed 3", COLOR_MODE_VIEWS, ".glb")[1])
    report = run_cli("physics", tmp_path / "shape.glb", "-o", tmp_path / "body", "--parts", 1)
    assert report["size"] == pytest.approx([1, 1, 3])


def test_make_display_glb_colors_uncolored_mesh(box_session, tmp_path):
    (tmp_path / "shape.glb").write_bytes(box_session.make_display_glb("Seed 3", COLOR_MODE_VIEWS))
    red, _, blue = read_mesh(tmp_path / "shape.glb").colors[0, 0]
    assert blue > red + 0.2


def test_edit_shape_rejects_missed_box_without_coordinates(box_session):
    with pytest.raises(InputError, match=r"^the box contains no part of the surface\D*$"):
        box_session.edit_shape("Seed 3", np.array([[2.0, 2, 2], [3, 3, 3]]), 0)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
@pytest.mark.slow
def test_viewer_complete_edit_download_end_to_end(session, viewer_url, monkeypatch, tmp_path):
    edit_calls = []
    may_edit = threading.Event()
    edit_shape = session.edit_shape

    def edit_shape_when_allowed(*arguments):
        edit_calls.append(arguments)
        may_edit.wait(TIMEOUT_MILLISECONDS / 1000)
        return edit_shape(*arguments)

    monkeypatch.setattr(session, "edit_shape", edit_shape_when_allowed)
    requested_urls = []
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"])
        page = browser.new_page(viewport={"width": 1000, "height": 640}, device_scale_factor=0.5)
        page.set_default_timeout(TIMEOUT_MILLISECONDS)
        expect.set_options(timeout=TIMEOUT_MILLISECONDS)
        page.on("request", lambda request: requested_urls.append(request.url))

        page.goto(viewer_url)
        expect(page.get_by_text(NAME_WITH_HTML, exact=True)).to_be_visible()
        page.get_by_role("button", name="Complete").click()
        expect(page.get_by_text("Seed 0:")).to_be_visible()
        view_colors_image = capture_viewport(page, tmp_path / "view_colors.png")

        page.get_by_label("Edit with a box").click()
        capture_viewport(page, tmp_path / "box.png")
        # Drag the +y arrow of the second corner's transform controls.
        x, y = project_to_canvas(page, INITIAL_BOX_CORNERS[1] + np.array([0, 0.22, 0]))
        page.mouse.move(x, y, steps=2)
        page.mouse.down()
        page.mouse.move(x, y - 30, steps=3)
        page.mouse.up()
        capture_viewport(page, tmp_path / "dragged.png")
        page.get_by_role("button", name="Regenerate the box").click()

        # Use the controls while the edit is blocked.
        busy_notice = page.get_by_text("Editing with seed 1")
        seed_input = page.get_by_label("Seed", exact=True)
        expect(busy_notice).to_be_visible()
        expect(seed_input).to_have_value("2")
        seed_input.fill("41")
        page.get_by_label("Edit with a box").click()
        select_option(page, "Color", COLOR_MODE_OBSERVED)
        expect(page.get_by_text("red vertices were generated")).to_be_visible()
        observed_colors_image = capture_viewport(page, tmp_path / "observed_colors.png")
        assert busy_notice.is_visible()
        may_edit.set()
        expect(page.get_by_text("of the surface was preserved")).to_be_visible()
        expect(busy_notice).to_be_hidden()
        assert seed_input.input_value() == "41"

        select_option(page, "Format", ".ply")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        download.value.save_as(tmp_path / "mesh.ply")
        assert download.value.suggested_filename.endswith("-edit-1-seed-1.ply")
        select_option(page, "Shape", "Seed 0")
        expect(page.get_by_text("Seed 0:")).to_be_visible()

    assert (abs(observed_colors_image - view_colors_image).max(2) > 30).sum() > 500
    [(_, actual_corners, _)] = edit_calls
    assert actual_corners[1] == pytest.approx(INITIAL_BOX_CORNERS[1] + np.array([0, 0.17, 0]), abs=0.06)
    mesh = trimesh.load_mesh(tmp_path / "mesh.ply")
    assert mesh.is_watertight
    expected_bounds = session.shapes["Edit 1, seed 1"].mesh.bounds
    np.testing.assert_allclose(session.frame.to_model(mesh.bounds), expected_bounds, atol=1e-5)
    assert all(url.startswith((viewer_url, "blob:", "data:")) for url in requested_urls)
