"""Conversion to GLB of the formats that only Blender reads, using an installed Blender."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from axolotl_jax.data_pipeline.archives import BLENDER_SUFFIXES
from axolotl_jax.data_pipeline.executors import Executor
from axolotl_jax.data_pipeline.sources import MeshSource, find_mesh_sources
from axolotl_jax.data_pipeline.staging import StagingArea, compute_cache_key
from axolotl_jax.data_pipeline.workers import ResourceLimits, run_in_subprocess
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_file_atomically
from axolotl_jax.io.mesh_reader import read_mesh
from axolotl_jax.locks import lock_directory

EXPORT_SCRIPT_PATH = Path(__file__).with_name("blender_export.py")
# This directory is deleted after each run, so it must differ from a dataset's staging directory, which may be in the
# same output directory and hold days of work.
CONVERSION_DIRECTORY_NAME = ".axolotl-converting"
# A .blend file can embed scripts and the input is untrusted, hence --disable-autoexec.
BLENDER_FLAGS = ("--background", "--factory-startup", "--disable-autoexec", "--python-exit-code", "1")


@dataclass(frozen=True)
class ConversionReport:
    """The result of `convert_to_glb`."""

    converted: int
    """The number of files that this run converted."""
    reused: int
    """The number of files whose output already existed."""
    skipped: list[dict[str, str]]
    """The `file` and the `reason` of each input that was not converted."""


def convert_to_glb(
    input_path: Path, output_directory: Path, blender: str, limits: ResourceLimits | None, executor: Executor
) -> ConversionReport:
    """Converts each Blender-only file under `input_path`, so that `a/b.fbx` becomes `a/b.fbx.glb`.

    Args:
        input_path: A file, an archive or a directory.
        output_directory: Receives the GLB files. Existing ones are not overwritten.
        blender: The name or path of the Blender executable.
        limits: The limits for each file, or None for no limits.
        executor: Runs the conversions.
    """
    executable = shutil.which(blender)
    if not executable:
        raise InputError(f"{blender}: executable not found; install Blender, or pass its path as `blender`")

    def is_converted(source: MeshSource) -> bool:
        return (output_directory / f"{source.name}.glb").exists()

    with lock_directory(output_directory):
        staging = StagingArea(output_directory.absolute() / CONVERSION_DIRECTORY_NAME)
        all_sources, skipped = find_mesh_sources(input_path, staging.directory / "unpacked")
        sources = [source for source in all_sources if source.needs_blender]
        pending = [source for source in sources if not is_converted(source)]
        executor(partial(_convert_or_record_error, staging, executable, limits), pending, "Converting")
        failed_names = [source.name for source in pending if not is_converted(source)]
        skipped += [{"file": name, "reason": staging.read_metadata(compute_cache_key(name))} for name in failed_names]
        shutil.rmtree(staging.directory, ignore_errors=True)
        if len(failed_names) == len(sources):
            if skipped:
                cause = f"{skipped[0]['file']}: {skipped[0]['reason']}"
            else:
                cause = f"no file has one of the suffixes {', '.join(BLENDER_SUFFIXES)}"
            raise InputError(f"no file could be converted; {cause}", path=input_path)
    return ConversionReport(len(pending) - len(failed_names), len(sources) - len(pending), skipped)


def convert_source_to_glb(executable: str, source: MeshSource, output_path: Path) -> None:
    """Runs the Blender `executable` on `source`, checks that the result is readable, and writes it to `output_path`."""
    with source.open() as source_path, tempfile.TemporaryDirectory() as temporary_directory:
        glb_path = Path(temporary_directory, "scene.glb")
        process = subprocess.run(
            [executable, *BLENDER_FLAGS, "--python", EXPORT_SCRIPT_PATH, "--", source_path, glb_path],
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode or not glb_path.exists():
            output_lines = (process.stdout + process.stderr).splitlines()
            error_lines = [line for line in output_lines if "Error" in line and "script" not in line]
            cause = error_lines[-1].strip() if error_lines else f"exit status {process.returncode}"
            raise InputError(f"Blender failed: {cause}")
        try:
            read_mesh(glb_path)
        except InputError as error:
            raise InputError(f"the converted GLB is invalid: {error.detail}") from error
        with write_file_atomically(output_path) as temporary_path:
            shutil.copyfile(glb_path, temporary_path)


def _convert_or_record_error(
    staging: StagingArea, executable: str, limits: ResourceLimits | None, source: MeshSource
) -> None:
    output_path = staging.directory.parent / f"{source.name}.glb"
    try:
        run_in_subprocess(limits, convert_source_to_glb, executable, source, output_path)
    except InputError as error:
        staging.write_metadata(compute_cache_key(source.name), str(error))
