"""Exports the cases of a sweep as files, so that an external method can be run on identical inputs."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image

from axolotl_jax.data_pipeline.sources import make_no_usable_mesh_error
from axolotl_jax.errors import InputError, wrap_read_errors
from axolotl_jax.eval.baselines import downsample_observed_points
from axolotl_jax.eval.cases import DepthPredictor, EvalCase, sample_cases
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject, EvalSet
from axolotl_jax.eval.parallel import map_over_devices
from axolotl_jax.eval.protocol import rank_views
from axolotl_jax.filesystem import check_output_directory, write_directory_atomically, write_json
from axolotl_jax.io.capture import Capture, View
from axolotl_jax.io.nerfstudio import write_views
from axolotl_jax.observation import FREE, OBJECT
from axolotl_jax.schema import parse_dataclass

OUTPUT_TYPE = "set of inputs"
CASE_INDEX_NAME = "cases.json"
POINTS_FILE_NAME = "points.ply"
# The gray levels of the three-level masks that Amodal3R reads. Occluded pixels are 0.
BACKGROUND_MASK_LEVEL = 255
VISIBLE_MASK_LEVEL = 188


def export_inputs(
    test_set: EvalSet, config: SweepConfig, depth_predictor: DepthPredictor | None, output_directory: Path
) -> dict[str, Any]:
    """Writes each case of `test_set` and `config` to `output_directory/SCENARIO/OBJECT`.

    Returns:
        The content of cases.json, with the keys `cases`, `skipped` and `config`.
    """
    if config.round_trip:
        raise InputError("round_trip is set: a round trip has no inputs to export other than the meshes")
    check_output_directory(output_directory, OUTPUT_TYPE, [CASE_INDEX_NAME])
    entries_by_object: dict[str, list[dict[str, Any]]] = {}
    skip_reasons: dict[str, str] = {}
    with write_directory_atomically(output_directory, OUTPUT_TYPE) as temporary_directory:

        def export_object(eval_object: EvalObject) -> None:
            try:
                cases = list(sample_cases(eval_object, eval_object.load_mesh(config.up), config, depth_predictor))
                entries_by_object[eval_object.name] = [_write_case(temporary_directory, case) for case in cases]
            except InputError as error:
                skip_reasons[eval_object.name] = str(error)

        map_over_devices(export_object, test_set.objects, config.batch_size, "Exporting")
        skipped = test_set.skipped + [{"file": name, "reason": skip_reasons[name]} for name in sorted(skip_reasons)]
        if not entries_by_object:
            raise make_no_usable_mesh_error(test_set.path, skipped)
        entries = [entry for name in sorted(entries_by_object) for entry in entries_by_object[name]]
        case_index = {"cases": entries, "skipped": skipped, "config": asdict(config)}
        write_json(temporary_directory / CASE_INDEX_NAME, case_index)
    return case_index


def check_export_matches_config(directory: Path, config: SweepConfig) -> None:
    """Raises `InputError` if `directory` has a cases.json whose cases differ from those of `config`.

    A directory of predictions has that file if they were written beside the exported inputs, or if it was copied.
    """
    index_path = directory / CASE_INDEX_NAME
    if not index_path.is_file():
        return
    with wrap_read_errors(index_path, "an index of cases"):
        exported_config = parse_dataclass(SweepConfig, json.loads(index_path.read_bytes())["config"])
    if changed_fields := config.diff_case_fields(exported_config):
        raise InputError(
            f"was exported with different values of {', '.join(changed_fields)}; use the same `config` and overrides",
            path=index_path,
        )


def _write_case(output_directory: Path, case: EvalCase) -> dict[str, Any]:
    """Writes the input files of `case` under `output_directory`, and returns its entry for cases.json."""
    observation = case.observation
    relative_path = f"{case.scenario_name}/{case.eval_object.key}"
    case_directory = output_directory / relative_path
    case_directory.mkdir(parents=True, exist_ok=True)

    views = Capture.from_observation(observation, case.world_frame).views
    if observation.point_count:
        world_points = case.world_frame.to_world(downsample_observed_points(case))
        trimesh.PointCloud(world_points).export(case_directory / POINTS_FILE_NAME)
    write_views(case_directory, views, POINTS_FILE_NAME if observation.point_count else None)
    if views:
        _write_three_level_masks(case_directory / "levels", views)
        _write_camera_matrices(case_directory / "cameras.npz", views)

    view_names = [view.name for view in views]
    return {
        "folder": relative_path,
        "object": case.eval_object.name,
        "category": case.eval_object.category,
        "scenario": case.scenario_name,
        "views": view_names,
        "best_view": view_names[rank_views(observation)[0]] if view_names else None,
    }


def _write_three_level_masks(directory: Path, views: Sequence[View]) -> None:
    """Writes a PNG mask in Amodal3R's format to `directory` for each of the `views`."""
    directory.mkdir(exist_ok=True)
    for view in views:
        labels = view.load().labels
        mask = np.select([labels == FREE, labels == OBJECT], [BACKGROUND_MASK_LEVEL, VISIBLE_MASK_LEVEL])
        Image.fromarray(mask.astype(np.uint8)).save(directory / f"{view.name}.png")


def _write_camera_matrices(path: Path, views: Sequence[View]) -> None:
    """Writes the 3×3 intrinsic matrices and the camera-to-world poses of `views` to the NPZ file `path`."""
    intrinsic_matrices = []
    for view in views:
        fx, fy, cx, cy = view.camera.intrinsics
        intrinsic_matrices.append([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    np.savez(path, intrinsics=np.array(intrinsic_matrices), poses=[view.camera.poses for view in views])
