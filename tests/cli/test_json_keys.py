"""Tests of the key check in `conftest.py`, and of the one report that no other test produces."""

import json
from argparse import Namespace
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from axolotl_jax.cli import COMMANDS
from axolotl_jax.cli.commands import view


def test_released_schemas_cover_every_command(released_schemas):
    assert released_schemas.keys() == set(COMMANDS)


def test_key_check_allows_added_key(run_with_key_check):
    expected = ({"encoded": 1, "added": 2}, "text")
    assert run_with_key_check("encode", lambda _: expected, Namespace()) == expected


def test_key_check_rejects_missing_nested_key(run_with_key_check):
    report = {"picture": "a.png", "samples": [{"file": "a.glb", "regime": "a"}, {"file": "b.glb"}]}
    with pytest.raises(AssertionError, match=r"--json .* \['samples.regime'\]"):
        run_with_key_check("preview", lambda _: (report, ""), Namespace())


def test_key_check_rejects_missing_fit_report_key(run_with_key_check, released_schemas, tmp_path):
    report = dict.fromkeys(released_schemas["edit"]) | {"drift": dict.fromkeys(released_schemas["edit"]["drift"])}
    report["mesh"] = "mesh.glb"
    (tmp_path / "mesh.fit.json").write_text(json.dumps({key: report[key] for key in report.keys() - {"components"}}))
    with pytest.raises(AssertionError, match=r"NAME.fit.json .* \['components'\]"):
        run_with_key_check("edit", lambda _: (report, ""), Namespace(output=tmp_path / "mesh.glb"))


def test_view_reports_server_address(monkeypatch):
    """The capture, the model and the server are stubs: `tests/apps/test_viewer.py` covers the real ones."""
    expected = "http://127.0.0.1:8080"
    monkeypatch.setattr("axolotl_jax.apps.demo.make_demo_capture", Mock())
    monkeypatch.setattr("axolotl_jax.apps.viewer.ViewerSession", Mock())
    monkeypatch.setattr("axolotl_jax.apps.viewer.serve_viewer", Mock(return_value=nullcontext(expected)))
    monkeypatch.setattr(view, "load_model", Mock())
    monkeypatch.setattr(view, "_wait_for_interrupt", Mock(side_effect=KeyboardInterrupt))
    report = view.run_command(Namespace(input=None, up=None, front=None, port=8080)).report
    assert report["address"] == expected
