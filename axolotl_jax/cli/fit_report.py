"""The fit report: the JSON file that `complete`, `photo` and `edit` write next to a mesh.

A report identifies its mesh by the keys `mesh` (the path) and `mesh_sha256`. Its file name is `NAME.fit.json`, or
`NAME.SUFFIX.fit.json` if the former belongs to another mesh or another program.

Other commands read the keys `up`, `up_vector`, `ground_normal` and `predicted_scale`.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_json

FIT_REPORT_SUFFIX = ".fit.json"
REQUIRED_KEYS = frozenset({"mesh", "up", "up_vector"})

logger = logging.getLogger(__name__)


def write_fit_report(mesh_path: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the report of the existing file `mesh_path`, and returns it. `fields` must have `up` and `up_vector`."""
    report = {"mesh": str(mesh_path), "mesh_sha256": _hash_file(mesh_path), **fields}
    write_json(select_report_path(mesh_path), report)
    return report


def read_fit_report(mesh_path: Path) -> dict[str, Any]:
    """Returns the report that was written for the current content of `mesh_path`, or `{}` if there is none."""
    if not mesh_path.is_file():
        return {}
    reports = {path: _parse_report(path) for path in _list_report_paths(mesh_path) if path.exists()}
    if not reports:
        return {}
    mesh_sha256 = _hash_file(mesh_path)
    for report in reports.values():
        # Version 0.1.0 wrote no hash, so its reports are matched by the file name.
        if report.get("mesh_sha256") == mesh_sha256 or ("mesh_sha256" not in report and _names_mesh(report, mesh_path)):
            return report
    for report_path in reports:
        logger.warning("Ignored %s: it was not written for the current content of %s", report_path, mesh_path.name)
    return {}


def read_mesh_metadata(mesh_path: Path) -> dict[str, Any]:
    """Returns the report of `mesh_path` or, if it has none, the `up` and `up_vector` that the file itself may store."""
    from axolotl_jax.geometry.frames import find_nearest_axis
    from axolotl_jax.io.up_vector import read_up_vector

    if report := read_fit_report(mesh_path):
        return report
    up_vector = read_up_vector(mesh_path)
    return {} if up_vector is None else {"up": find_nearest_axis(up_vector), "up_vector": up_vector.tolist()}


def select_report_path(mesh_path: Path) -> Path:
    """Returns the path of a previous report for `mesh_path`, or else the first report path that does not exist.

    Raises:
        InputError: If both report paths are unrelated files.
    """
    report_paths = _list_report_paths(mesh_path)
    for report_path in report_paths:
        if _names_mesh(_parse_report(report_path), mesh_path):
            return report_path
    for report_path in report_paths:
        if not report_path.exists():
            return report_path
    raise InputError(
        f"refusing to overwrite {' or '.join(map(str, report_paths))}: neither is the fit report of {mesh_path.name}; "
        "choose another output path"
    )


def _list_report_paths(mesh_path: Path) -> tuple[Path, Path]:
    return mesh_path.with_suffix(FIT_REPORT_SUFFIX), mesh_path.with_name(mesh_path.name + FIT_REPORT_SUFFIX)


def _parse_report(report_path: Path) -> dict[str, Any]:
    """Returns the content of `report_path`, or `{}` if the file is missing or is not a fit report."""
    try:
        content = json.loads(report_path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) and content.keys() >= REQUIRED_KEYS else {}


def _names_mesh(report: Mapping[str, Any], mesh_path: Path) -> bool:
    """Returns whether the key `mesh` of `report` has the file name of `mesh_path`. The directory may have moved."""
    return Path(str(report.get("mesh", ""))).name == mesh_path.name


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
