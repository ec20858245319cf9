"""Runs a sweep. The results of each object are saved as soon as it finishes, so repeating the command resumes it."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from axolotl_jax.data_pipeline.sources import make_no_usable_mesh_error
from axolotl_jax.data_pipeline.staging import StagingArea, compute_cache_key
from axolotl_jax.distributed import run_on_primary_host, wait_for_all_hosts
from axolotl_jax.errors import InputError, MissingExtraError
from axolotl_jax.eval.cases import DepthPredictor
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.eval.datasets import EvalObject, EvalSet, compute_source_hash, is_same_test_set
from axolotl_jax.eval.methods import EvalMethod
from axolotl_jax.eval.parallel import map_over_devices
from axolotl_jax.eval.report import OUTPUT_FILE_NAMES, OUTPUT_TYPE, write_report
from axolotl_jax.eval.scoring import CaseResult, evaluate_object, upgrade_case_result
from axolotl_jax.filesystem import check_output_directory, read_versioned_json, write_json
from axolotl_jax.locks import lock_directory
from axolotl_jax.schema import diff_fields

PROGRESS_DIRECTORY_NAME = ".axolotl-trials"
FORMAT_VERSION = 1
MAX_LISTED_FIELD_COUNT = 5


@dataclass(frozen=True)
class EvalRunner:
    """Evaluates `method` on `test_set` in each scenario of `config`, and writes a report to `output_directory`."""

    method: EvalMethod
    test_set: EvalSet
    config: SweepConfig
    depth_predictor: DepthPredictor | None
    output_directory: Path

    def run_sweep(self, allow_replace: bool = False) -> dict[str, Any]:
        """Evaluates the objects that have no saved results, and returns the content of summary.json.

        The hosts of a cluster are assigned objects round-robin, and must share `output_directory`.

        Args:
            allow_replace: Whether to discard saved results that have different settings, instead of raising an error.
        """
        with ExitStack() as exit_stack:
            run_on_primary_host(lambda: exit_stack.enter_context(lock_directory(self.output_directory)))
            is_new_sweep = not self._progress.directory.exists()
            pending_indices = run_on_primary_host(lambda: self._start_sweep(allow_replace))
            pending_objects = [self.test_set.objects[index] for index in pending_indices]
            progress_label = f"Evaluating {self.method.name}"
            map_over_devices(self._evaluate_and_save, pending_objects, self.config.batch_size, progress_label)
            wait_for_all_hosts()
            return run_on_primary_host(lambda: self._finish_sweep(is_new_sweep))

    @property
    def _progress(self) -> StagingArea:
        """The saved results: one metadata entry for each object, and one JPEG record for each case."""
        return StagingArea(self.output_directory / PROGRESS_DIRECTORY_NAME)

    def _start_sweep(self, allow_replace: bool) -> list[int]:
        """Records the settings, and returns the indices of the pending objects. A skipped object is retried."""
        check_output_directory(self.output_directory, OUTPUT_TYPE, OUTPUT_FILE_NAMES)
        self._record_settings(allow_replace)
        required_key = "pictured" if self.config.pictures else "trials"
        pending_indices = []
        for index, eval_object in enumerate(self.test_set.objects):
            metadata = self._progress.read_metadata(self._compute_object_key(eval_object)) or {}
            if not metadata.get(required_key):
                pending_indices.append(index)
        return pending_indices

    def _record_settings(self, allow_replace: bool) -> None:
        """Writes sweep.json. If the previous one differs, deletes the saved results or raises `InputError`."""
        settings = {
            **self.method.identity,
            "config": asdict(replace(self.config, pictures=0, batch_size=0)),
            "depth": self.depth_predictor.name if self.depth_predictor else None,
        }
        # Convert tuples to lists, as in the stored settings.
        settings = json.loads(json.dumps(settings))
        object_names = [eval_object.name for eval_object in self.test_set.objects]
        settings_path = self._progress.directory / "sweep.json"
        if settings_path.exists():
            previous_sweep = read_versioned_json(settings_path, FORMAT_VERSION)
            changed_fields = diff_fields(previous_sweep["settings"], settings)
            if not is_same_test_set(object_names, previous_sweep["objects"]):
                changed_fields.append("the test set")
            if changed_fields and not allow_replace:
                raise InputError(
                    f"contains a sweep that differs in "
                    f"{', '.join(changed_fields[:MAX_LISTED_FIELD_COUNT])}; "
                    "choose another directory, or set `allow_replace`",
                    path=self.output_directory,
                )
            if changed_fields:
                shutil.rmtree(self._progress.directory)
        write_json(settings_path, {"format_version": FORMAT_VERSION, "settings": settings, "objects": object_names})

    def _compute_object_key(self, eval_object: EvalObject) -> str:
        """Returns the cache key of `eval_object`, which changes with its mesh, prediction and depth files."""
        case_file_hashes = [
            reader.case_files.compute_stat_hashes(eval_object)
            for reader in (self.method, self.depth_predictor)
            if reader and reader.case_files
        ]
        return compute_cache_key(eval_object.name, compute_source_hash(eval_object.source), case_file_hashes)

    def _evaluate_and_save(self, eval_object: EvalObject) -> None:
        """Saves the results and figures of `eval_object`, or the reason why it was skipped."""
        object_key = self._compute_object_key(eval_object)
        try:
            results_and_figures = list(evaluate_object(self.method, eval_object, self.config, self.depth_predictor))
        except MemoryError, MissingExtraError:
            raise
        except InputError as error:
            self._progress.write_metadata(object_key, {"skipped": str(error)})
            return
        except Exception as error:
            error.add_note(f"This occurred while evaluating {eval_object.name}.")
            raise
        for result, figure in results_and_figures:
            if figure:
                self._progress.write_record(compute_cache_key(object_key, result.scenario), figure)
        serialized_results = [asdict(result) for result, _ in results_and_figures]
        metadata = {"trials": serialized_results, "pictured": bool(self.config.pictures)}
        self._progress.write_metadata(object_key, metadata)

    def _finish_sweep(self, is_new_sweep: bool) -> dict[str, Any]:
        """Writes the report from the saved results, and returns the content of summary.json."""
        results = []
        skipped = list(self.test_set.skipped)
        object_keys = {eval_object.name: self._compute_object_key(eval_object) for eval_object in self.test_set.objects}
        for eval_object in self.test_set.objects:
            metadata = self._progress.read_metadata(object_keys[eval_object.name])
            if not metadata:
                raise InputError(
                    f"{eval_object.name}: has no result. Its files changed during the sweep, or the hosts do not share "
                    f"them and {self.output_directory}; run the command again"
                )
            for fields in metadata.get("trials", ()):
                results.append(replace(CaseResult(**upgrade_case_result(fields)), category=eval_object.category))
            if "skipped" in metadata:
                skipped.append({"file": eval_object.name, "reason": metadata["skipped"]})
        if not results:
            if is_new_sweep:
                shutil.rmtree(self._progress.directory)
            raise make_no_usable_mesh_error(self.test_set.path, skipped)

        def read_figure(result: CaseResult) -> bytes:
            figure_key = compute_cache_key(object_keys[result.name], result.scenario)
            return self._progress.get_record_path(figure_key).read_bytes()

        sweep_metadata = {"model": self.method.name, "test_set": self.test_set.path.resolve().name, "skipped": skipped}
        return write_report(self.output_directory, results, self.config, sweep_metadata, read_figure)
