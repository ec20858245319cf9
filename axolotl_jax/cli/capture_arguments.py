"""Arguments that describe an input capture, and their conversion to keywords of `axolotl_jax.read`."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from axolotl_jax.cli.argument_types import ALL_INSTANCES, parse_instance_id
from axolotl_jax.cli.arguments import add_axis_argument, check_outputs_are_not_inputs
from axolotl_jax.cli.field_arguments import add_field_arguments, get_field_values
from axolotl_jax.errors import InputError
from axolotl_jax.io.read_options import ReadOptions

if TYPE_CHECKING:
    from axolotl_jax.io.capture import Capture

BOX_METAVARS = ("X0", "Y0", "Z0", "X1", "Y1", "Z1")
# The flags that are named parameters of `read`. Its other keywords are the fields of `ReadOptions`.
READ_PARAMETER_NAMES = ("points", "splat", "predicted_depth", "box", "pick", "extent", "angles")
# The fields of `ReadOptions` that describe one photograph. The other fields apply only to other inputs.
PHOTO_OPTION_NAMES = ("mask", "mask_means", "instance", "depth", "depth_scale", "depth_along", "intrinsics", "view")
READ_FLAG_SETTINGS: dict[str, dict[str, Any]] = {
    "mask": {"aliases": ["--masks"]},
    "instance": {"type": parse_instance_id, "metavar": "ID"},
    "intrinsics": {"type": str, "nargs": "+"},
}


def add_capture_arguments(parser: ArgumentParser, input_count: Literal["?", "+"] | None = None) -> None:
    """Adds the positional input, with `input_count` as its `nargs`, and every flag that `read_capture` reads."""
    parser.add_argument(
        "input",
        type=Path,
        nargs=input_count,
        metavar="INPUT",
        help="nerfstudio or COLMAP directory, .npz file, image, point cloud, Gaussian splat or mesh",
    )

    group = parser.add_argument_group("additional inputs")
    group.add_argument("--points", type=Path, metavar="FILE", help="point cloud or mesh to use with the views or image")
    group.add_argument("--splat", type=Path, metavar="PLY", help="Gaussian splat from which to render the views' depth")
    group.add_argument(
        "--predicted-depth",
        metavar="SOURCE",
        help="directory of .npy files named after the images, or a depth model; aligned to the views' measured depth",
    )

    add_field_arguments(parser.add_argument_group("reading"), ReadOptions, READ_FLAG_SETTINGS)

    group = parser.add_argument_group("object selection")
    group.add_argument("--box", nargs=6, type=float, metavar=BOX_METAVARS, help="loose bounding box of the object")
    group.add_argument(
        "--pick", nargs="+", type=float, metavar="N", help="point X Y Z on the object, or pixel X Y in the first view"
    )
    group.add_argument(
        "--extent",
        nargs=6,
        type=float,
        metavar=BOX_METAVARS,
        help="tight bounding box of the full object, including occluded parts",
    )

    add_orientation_arguments(parser)


def add_mask_and_depth_arguments(parser: ArgumentParser) -> None:
    """Adds the flags of `PHOTO_OPTION_NAMES`."""
    excluded_names = {field.name for field in fields(ReadOptions)} - set(PHOTO_OPTION_NAMES)
    add_field_arguments(parser.add_argument_group("masks and depth"), ReadOptions, READ_FLAG_SETTINGS, excluded_names)


def add_orientation_arguments(parser: ArgumentParser) -> None:
    """Adds `--up`, `--front` and `--angles`."""
    group = parser.add_argument_group("object orientation (default: estimated)")
    add_axis_argument(group, "--up", "up axis of the object")
    add_axis_argument(group, "--front", "front axis of the object")
    group.add_argument(
        "--angles",
        nargs=3,
        type=float,
        metavar=("AZIMUTH", "ELEVATION", "ROLL"),
        help="viewpoint of the first view relative to the object, in degrees, in Orient Anything's convention",
    )


def get_read_options(arguments: Namespace) -> dict[str, Any]:
    """Returns the flags that were set in `arguments`, as keyword arguments of `read`."""
    options = {name: value for name in READ_PARAMETER_NAMES if (value := vars(arguments).get(name)) is not None}
    options |= get_field_values(arguments, ReadOptions)
    if options.get("instance") == ALL_INSTANCES and arguments.command != "complete":
        raise InputError(f"must be one ID; only `axolotl complete` accepts {ALL_INSTANCES!r}", parameter="instance")
    intrinsics_text = " ".join(arguments.intrinsics or ())
    if intrinsics_text:
        try:
            options["intrinsics"] = [float(token) for token in intrinsics_text.replace(",", " ").split()]
        except ValueError:
            options["intrinsics"] = Path(intrinsics_text)
    return options


def read_capture(arguments: Namespace, *output_paths: Path | None) -> Capture:
    """Returns the input capture, after checking that none of `output_paths` is one of its files."""
    from axolotl_jax.io.capture_reader import read

    capture = read(arguments.input, **get_read_options(arguments))
    check_outputs_are_not_inputs(output_paths, capture.all_files)
    return capture
