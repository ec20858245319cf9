"""Arguments that several commands share, and the functions that interpret their parsed values."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from axolotl_jax.cli.argument_types import (
    make_int_parser,
    parse_axis,
    parse_image_path,
    parse_local_path,
    parse_resource_limit,
)
from axolotl_jax.cli.field_arguments import add_field_arguments, get_field_values
from axolotl_jax.cli.fit_report import read_mesh_metadata, select_report_path
from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import list_output_files
from axolotl_jax.models.config import PRESETS, SamplingConfig

if TYPE_CHECKING:
    from argparse import _ActionsContainer

    from axolotl_jax.completion.model import Model
    from axolotl_jax.data_pipeline.executors import Executor
    from axolotl_jax.data_pipeline.workers import ResourceLimits

AXIS_NAMES = ("+x", "-x", "+y", "-y", "+z", "-z")


def add_distributed_arguments(parser: ArgumentParser) -> None:
    """Adds the flags that `maybe_initialize_distributed` reads."""
    group = parser.add_argument_group("multi-host execution (run the same command on every host)")
    group.add_argument("--distributed", action="store_true", help="detect the enclosing TPU pod or Slurm job")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="address of process 0, if it cannot be detected")
    group.add_argument("--processes", type=make_int_parser(1, 100_000), metavar="N", help="total number of processes")
    group.add_argument(
        "--process-id", type=make_int_parser(0, 100_000), metavar="N", help="zero-based index of this process"
    )


def maybe_initialize_distributed(arguments: Namespace) -> None:
    """Initializes multi-host JAX if any multi-host flag is set. Must be called before the first JAX computation."""
    from axolotl_jax.distributed import initialize_distributed

    cluster_spec = (arguments.coordinator, arguments.processes, arguments.process_id)
    if arguments.distributed or cluster_spec != (None, None, None):
        initialize_distributed(*cluster_spec)


def add_output_argument(parser: ArgumentParser, metavar: str, help_text: str, default: str | None = None) -> None:
    """Adds `-o`/`--output`, a local path that is required unless it has a `default`."""
    parser.add_argument(
        "-o", "--output", type=parse_local_path, metavar=metavar, help=help_text, default=default, required=not default
    )


def add_mesh_output_arguments(parser: ArgumentParser) -> None:
    """Adds `--output`, `--faces` and `--picture`."""
    add_output_argument(parser, "MESH", "output mesh file: .glb, .obj, .ply or .stl")
    parser.add_argument(
        "--faces", type=make_int_parser(20, 10**9), metavar="N", help="decimate the mesh to at most N faces"
    )
    parser.add_argument(
        "--picture", type=parse_image_path, metavar="PNG", help="also write a figure of the model input and the result"
    )


def get_mesh_output_paths(arguments: Namespace) -> list[Path | None]:
    """Validates the mesh suffix, and returns the paths of the mesh, its fit report and the figure (or None)."""
    from axolotl_jax.io.mesh_writer import check_mesh_path

    check_mesh_path(arguments.output)
    return [arguments.output, select_report_path(arguments.output), arguments.picture]


def check_outputs_are_not_inputs(output_paths: Iterable[Path | None], input_paths: Sequence[Path | None]) -> None:
    """Raises `InputError` if writing one of `output_paths` would replace one of `input_paths`. Ignores None entries.

    Writing to a directory replaces the files of its previous output.
    """
    for output_path in filter(None, output_paths):
        for replaced_path in list_output_files(output_path) if output_path.is_dir() else [output_path]:
            if not replaced_path.exists():
                continue
            if any(path and path.exists() and replaced_path.samefile(path) for path in input_paths):
                raise InputError("is part of the input; choose another output path", path=replaced_path)


def add_axis_argument(parser: _ActionsContainer, flag: str, help_text: str) -> None:
    """Adds `flag`, whose value is one of `AXIS_NAMES`."""
    parser.add_argument(
        flag,
        type=parse_axis,
        choices=AXIS_NAMES,
        metavar="AXIS",
        help=f"{help_text}; pass a negative axis as {flag}=-z",
    )


def add_mesh_input_arguments(parser: ArgumentParser) -> None:
    """Adds the input mesh and `--up`, which `resolve_mesh_up` reads."""
    parser.add_argument("mesh", type=Path, metavar="MESH", help="input mesh file")
    add_axis_argument(parser, "--up", "up axis of the mesh (default: from its .fit.json or a viewer download, else +y)")


def resolve_mesh_up(arguments: Namespace) -> tuple[str, list[float] | None]:
    """Returns `(up_axis, up_vector)` of the input mesh, from `--up` or else from `read_mesh_metadata`.

    `up_axis` is the nearest signed axis, +y by default. `up_vector` is None unless the metadata provides it.
    """
    if arguments.up:
        return arguments.up, None
    metadata = read_mesh_metadata(arguments.mesh)
    return metadata.get("up", "+y"), metadata.get("up_vector")


def add_dataset_argument(parser: ArgumentParser) -> None:
    """Adds the positional dataset directory."""
    parser.add_argument(
        "dataset", type=parse_local_path, metavar="DATASET", help="dataset directory written by `axolotl prepare`"
    )


def add_config_argument(parser: ArgumentParser, default: str | None = None) -> None:
    """Adds `--config`, which is required unless it has a `default`."""
    help_text = "config name or Python file; override a field with --config.FIELD=VALUE"
    if default:
        help_text += f" (default: {default})"
    parser.add_argument("--config", metavar="CONFIG", help=help_text, default=default, required=not default)


def add_eval_set_arguments(parser: ArgumentParser) -> None:
    """Adds the test meshes, `--config`, `--depth` and `--labels`."""
    parser.add_argument("meshes", type=Path, metavar="MESHES", help="directory or archive of ground-truth meshes")
    add_config_argument(parser, default="quick")
    parser.add_argument(
        "--depth",
        metavar="SOURCE",
        help="source of predicted depth: a directory of SCENARIO/OBJECT.npy files, or a Transformers depth model",
    )
    parser.add_argument(
        "--labels",
        type=Path,
        metavar="FILE",
        help="CSV file of categories, with the columns `file` and `label` (default: each object's directory name)",
    )


def add_model_argument(parser: ArgumentParser) -> None:
    """Adds `--model`."""
    parser.add_argument(
        "--model", default="nano", help="model name or directory, RUN[@STEP], or Hub OWNER/NAME (default: nano)"
    )


def add_dino_argument(parser: ArgumentParser) -> None:
    """Adds `--dino`."""
    parser.add_argument(
        "--dino", metavar="SOURCE", help="DINOv2 image encoder for Hunyuan3D-Omni (default: dinov2-large)"
    )


def add_seed_argument(parser: ArgumentParser) -> None:
    """Adds `--seed`."""
    parser.add_argument("--seed", type=make_int_parser(0, 2**31 - 1), default=0, help="random seed (default: 0)")


def add_sampling_arguments(parser: ArgumentParser) -> None:
    """Adds `--preset`, `--dtype` and one flag for each field of `SamplingConfig`."""
    group = parser.add_argument_group("sampling (defaults come from the model's config)")
    group.add_argument("--preset", choices=PRESETS, help="sampling preset; fast costs a third of 50 guided steps")
    add_field_arguments(group, SamplingConfig, {"guidance_interval": {"metavar": ("START", "END")}})
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="compute precision")


def load_model(arguments: Namespace, name_or_path: str | Path | None = None) -> Model:
    """Returns the model `name_or_path` (default: `--model`), with the flags of `add_sampling_arguments` applied."""
    from axolotl_jax.completion.model import load

    model = load(name_or_path or arguments.model, arguments.dtype)
    return model.with_sampling(arguments.preset, **get_field_values(arguments, SamplingConfig))


def add_completion_arguments(parser: ArgumentParser) -> None:
    """Adds the output, model and sampling arguments that `complete` and `photo` share."""
    add_mesh_output_arguments(parser)
    parser.add_argument(
        "--colour",
        "--color",
        choices=["views", "spread", "none"],
        help="vertex colors: projected from the views, the deviation between seeds, or none "
        "(default: views, or spread with --seeds)",
    )
    add_model_argument(parser)
    add_seed_argument(parser)
    add_sampling_arguments(parser)


def add_worker_arguments(parser: ArgumentParser) -> None:
    """Adds the flags that `configure_workers` reads."""
    group = parser.add_argument_group("workers")
    group.add_argument(
        "--workers",
        type=make_int_parser(0, 4096),
        metavar="N",
        help="number of worker processes (default: one per CPU core, or chosen by Beam); "
        "0 runs in the main process, without resource limits",
    )
    group.add_argument(
        "--timeout", type=parse_resource_limit, default=600, metavar="SECONDS", help="timeout per object (default: 600)"
    )
    group.add_argument(
        "--memory", type=parse_resource_limit, default=8, metavar="GB", help="memory limit per object (default: 8)"
    )
    group.add_argument(
        "--beam",
        nargs="?",
        const=[],
        type=shlex.split,
        metavar="OPTIONS",
        help="run on Apache Beam with these pipeline options, for example --beam='--runner=FlinkRunner'",
    )


def configure_workers(arguments: Namespace, shared_directory: Path) -> tuple[ResourceLimits | None, Executor]:
    """Returns the per-object resource limits (None for `--workers 0`) and the executor.

    Args:
        arguments: Parsed flags of `add_worker_arguments`.
        shared_directory: A directory that every worker can access, for Beam's intermediate files.
    """
    from axolotl_jax.data_pipeline.executors import execute_on_threads, make_beam_executor
    from axolotl_jax.data_pipeline.workers import ResourceLimits
    from axolotl_jax.geometry.platform_dispatch import CPU_CORE_COUNT

    limits = None if arguments.workers == 0 else ResourceLimits(arguments.timeout, arguments.memory)
    if arguments.beam is not None:
        return limits, make_beam_executor(arguments.beam, shared_directory.absolute() / "beam")
    return limits, partial(execute_on_threads, thread_count=arguments.workers or CPU_CORE_COUNT)
