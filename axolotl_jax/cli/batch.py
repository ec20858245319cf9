"""Runs `axolotl complete` on several inputs in one process, and resumes an interrupted batch.

Each fit report records the settings and input files that produced its mesh. A mesh whose record is current is reused.
"""

import hashlib
import json
import logging
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from axolotl_jax.cli.fit_report import read_fit_report
from axolotl_jax.cli.reports import CommandOutput, format_skipped_files
from axolotl_jax.errors import InputError, NoSpaceError

if TYPE_CHECKING:
    from axolotl_jax.completion.model import Model

# argparse destinations that do not affect the mesh of an input.
IGNORED_SETTING_NAMES = frozenset(
    {"input", "output", "format", "replace", "json", "run_command", "overrides", "debug", "parameter_flags"}
)
# Prefix of the file names that identify a capture by its directory, such as transforms.json.
CAPTURE_MANIFEST_PREFIX = "transforms"

logger = logging.getLogger(__name__)


def run_batch(
    arguments: Namespace, model: Model, complete_input: Callable[[Namespace], CommandOutput]
) -> CommandOutput:
    """Completes each of `arguments.input` into the directory `arguments.output`, and skips the invalid ones.

    Args:
        arguments: The parsed flags of `axolotl complete`.
        model: The model that `complete_input` uses.
        complete_input: Completes one input, given a copy of `arguments` with its `input` and `output`.

    Raises:
        InputError: If two inputs have the same name, or if every input was skipped.
    """
    from tqdm import tqdm

    mesh_paths = assign_mesh_paths(arguments.input, arguments.output, arguments.format or "glb")
    reports = []
    skipped = []
    reused_count = 0
    for input_path, mesh_path in tqdm(mesh_paths.items(), "Completing", unit="input"):
        input_arguments = Namespace(**vars(arguments) | {"input": input_path, "output": mesh_path})
        report = {} if arguments.replace else read_fit_report(mesh_path)
        if _is_report_current(report, input_arguments, model):
            reused_count += 1
            reports.append(report)
            continue
        is_new_mesh = not mesh_path.exists()
        try:
            if not (is_new_mesh or arguments.replace):
                _check_can_overwrite(mesh_path, report, input_path)
            arguments.output.mkdir(parents=True, exist_ok=True)
            reports.append(complete_input(input_arguments).report)
        except NoSpaceError:
            raise
        except InputError as error:
            reason = error.detail if error.path == input_path else str(error)
            skipped.append({"file": str(input_path), "reason": reason})
            logger.warning("%s", *format_skipped_files(skipped[-1:]))
        finally:
            # After an interrupt between the mesh and its report, the next run would take the mesh for the user's.
            if is_new_mesh and not read_fit_report(mesh_path):
                mesh_path.unlink(missing_ok=True)

    if not reports:
        raise InputError(f"none of the {len(skipped)} input(s) could be completed; the first: {skipped[0]['reason']}")
    completed_count = len(reports) - reused_count
    messages = [
        f"{report['mesh']}: {message}"
        for report in reports
        for message in (*report.get("notes", ()), *report["complaints"])
    ]
    messages += format_skipped_files(skipped)
    messages.append(
        f"Wrote {completed_count:,} mesh(es) to {arguments.output}; reused {reused_count:,}, skipped {len(skipped):,}"
    )
    summary = {"completed": completed_count, "reused": reused_count, "skipped": skipped, "meshes": reports}
    return CommandOutput(summary, "\n".join(messages))


def assign_mesh_paths(input_paths: Sequence[Path], output_directory: Path, file_format: str) -> dict[Path, Path]:
    """Returns the mesh path `output_directory/NAME.file_format` of each of `input_paths`.

    Raises:
        InputError: If two inputs have the same name. Letter case is ignored, as some file systems do.
    """
    inputs_by_name: dict[str, Path] = {}
    mesh_paths = {}
    for input_path in input_paths:
        mesh_path = output_directory / f"{get_input_name(input_path)}.{file_format}"
        name = mesh_path.name.casefold()
        if name in inputs_by_name:
            raise InputError(
                f"{inputs_by_name[name]} and {input_path} would both be written to {mesh_path}; "
                "rename one, or complete them into different directories"
            )
        inputs_by_name[name] = input_path
        mesh_paths[input_path] = mesh_path
    return mesh_paths


def get_input_name(input_path: Path) -> str:
    """Returns the name of a capture directory, also given its transforms.json, or else the stem of a file."""
    if input_path.suffix.lower() == ".json" and input_path.name.startswith(CAPTURE_MANIFEST_PREFIX):
        input_path = input_path.parent
    if not input_path.is_dir():
        return input_path.stem
    return input_path.resolve().name if input_path.name in ("", "..") else input_path.name


def describe_source(arguments: Namespace, model: Model, input_files: Iterable[Path]) -> dict[str, Any]:
    """Returns the `source` entry of a fit report: the absolute input and `input_files`, and a fingerprint.

    The fingerprint covers the settings in `arguments`, the config and weights of `model`, and the size and modification
    time of the input and plugin files. A model's name is not enough: `RUN@best` changes as the run continues.
    """
    input_files = sorted({path.resolve() for path in input_files})
    plugin_files = arguments.plugin or ()
    file_versions = [(path.stat().st_size, path.stat().st_mtime_ns) for path in (*input_files, *plugin_files)]
    settings = {name: value for name, value in vars(arguments).items() if name not in IGNORED_SETTING_NAMES}
    dependencies = [arguments.input.resolve(), settings, file_versions, model.config, model.weights_fingerprint]
    description = json.dumps(dependencies, default=str, sort_keys=True)
    fingerprint = hashlib.sha256(description.encode()).hexdigest()
    return {"input": str(arguments.input.resolve()), "files": list(map(str, input_files)), "fingerprint": fingerprint}


def _check_can_overwrite(mesh_path: Path, report: dict[str, Any], input_path: Path) -> None:
    """Raises `InputError` unless the fit `report` of `mesh_path` shows that it is a completion of `input_path`."""
    previous_input = report.get("source", {}).get("input")
    if previous_input == str(input_path.resolve()):
        return
    reason = (
        f"is the completion of {previous_input}" if previous_input else "was modified or written by another command"
    )
    raise InputError(f"refusing to overwrite {mesh_path}: it {reason}; move it, or pass --replace")


def _is_report_current(report: dict[str, Any], arguments: Namespace, model: Model) -> bool:
    """Returns whether `report` was produced by `model` with `arguments`, from files that have not changed."""
    if "source" not in report:
        return False
    input_files = [Path(name) for name in report["source"]["files"]]
    has_all_files = all(path.exists() for path in input_files)
    return has_all_files and describe_source(arguments, model, input_files) == report["source"]
