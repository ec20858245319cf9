"""Pins the released keys of every command's `--json` output and of `NAME.fit.json`.

Keys may be added, but not removed or renamed. Once this directory is collected, every command that succeeds in the
test process is checked, including those that tests in other directories run, so the check costs no extra runs.

A schema is a set of required keys, or a dict from required keys to the schemas of their values (None for any value).
The key `*` stands for every value of a mapping, and the suffix `?` marks a key that some runs omit. The schema of a
list applies to each of its items.
"""

import importlib
import json
from functools import partial

import pytest

from axolotl_jax.cli import COMMANDS
from axolotl_jax.cli.fit_report import select_report_path


def make_schema(*keys, **nested_schemas):
    return dict.fromkeys(keys) | nested_schemas


def list_statistic_keys(metric_names):
    return [f"{name}{suffix}" for name in metric_names for suffix in ("", "_deviation", "_interval")]


COMPARED_METRICS = ("f_score", "precision", "recall", "chamfer", "voxel_iou")
METRICS = (*COMPARED_METRICS, "accuracy", "completeness", "solid_iou")
SKIPPED_FILE = {"file", "reason"}
COMPLETION_REPORT = make_schema(
    *("mesh", "up", "up_vector", "front_vector", "views", "points", "assumed", "notes", "complaints"),
    fit={"point_distance", "silhouette_overlap", "free_space_violation", "components", "open_edges", "close_share"},
)
SCENARIO_SUMMARY = make_schema(
    *("objects", "failures", "hidden_share", "median_seconds"),
    *list_statistic_keys(f"{name}{suffix}" for name in METRICS for suffix in ("", "_icp", "_no_icp")),
    observed_points=set(list_statistic_keys(METRICS)),
    categories={"*": {"objects", "failures", *list_statistic_keys(METRICS)}},
)
EVALUATION_SUMMARY = make_schema(
    *("model", "test_set", "missing", "causes", "config", "definitions"),
    scenarios={"*": SCENARIO_SUMMARY},
    skipped=SKIPPED_FILE,
)
COMPARISON_SUMMARY = make_schema(
    *("notes", "definitions"),
    differences={
        *("test_set", "method", "against", "scenario", "objects", "better", "worse"),
        *list_statistic_keys(f"{name}_difference" for name in COMPARED_METRICS),
    },
    scores={"test_set", "method", "scenario", "objects", "failures", *list_statistic_keys(COMPARED_METRICS)},
)
MULTI_METHOD_EVALUATION_SUMMARY = COMPARISON_SUMMARY | {"methods": EVALUATION_SUMMARY}

RELEASED_SCHEMAS = {
    "demo": {*METRICS, "observed_points_f_score", "mesh", "picture"},
    "complete": COMPLETION_REPORT,
    "inspect": {
        *("views", "points", "bounds", "chosen_views", "up", "up_vector", "front_vector"),
        *("assumed", "notes", "picture"),
    },
    "photo": COMPLETION_REPORT,
    "edit": make_schema(
        *("mesh", "components", "open_edges", "region_share", "up", "up_vector"),
        drift={"mean", "percentile_99", "share_within"},
    ),
    "render": {"view", "camera"},
    "physics": {"folder", "size", "volume", "mass", "centre_of_mass", "inertia", "parts", "notes", "body_from_mesh"},
    "view": {"address"},
    "observe": {"views", "points", "hidden_share"},
    "score": set(METRICS),
    "to-glb": make_schema("converted", "reused", skipped=SKIPPED_FILE),
    "widen": {"kinds"},
    "prepare": make_schema("prepared", "reused", "removed", "missing_textures", skipped=SKIPPED_FILE),
    "encode": {"encoded"},
    "filter": {"objects", "kept", "counts", "dropped", "labelled", "accuracy"},
    "upgrade": {"previous_format_version", "format_version"},
    "preview": make_schema("picture", samples={"file", "regime"}),
    "plan": make_schema(
        *("devices", "parameters", "trainable_parameters", "flops_per_step"),
        *("memory_per_device", "usable_memory", "fits", "days"),
        mesh={"replica", "data", "fsdp", "tensor"},
        memory={"parameters", "optimiser", "average", "gradients", "working_weights", "activations", "batches"},
    ),
    "train": {"resumed_from", "step", "devices", "loss", "stopped"},
    "export": {"model", "step", "licence"},
    "evaluate": EVALUATION_SUMMARY,
    "export-inputs": make_schema("cases", skipped=SKIPPED_FILE),
    "compare": COMPARISON_SUMMARY,
    "convert": {"model", "parameters", "licence", "converted_from", "revisions", "sha256"},
    "verify": {"passed": None, "round_trip": {"f_score", "needed"}, "generation?": {"f_score", "needed"}},
}
FIT_REPORT_COMMANDS = {"complete", "photo", "edit"}


def find_missing_keys(value, schema, prefix=""):
    """Returns the dotted paths of the keys that `schema` requires and the JSON `value` lacks."""
    if schema is None:
        return []
    if isinstance(value, list):
        return [path for item in value for path in find_missing_keys(item, schema, prefix)]
    if isinstance(schema, set):
        schema = dict.fromkeys(sorted(schema))
    missing_paths = []
    for pattern, nested_schema in schema.items():
        keys = list(value) if pattern == "*" else [pattern.removesuffix("?")]
        for key in keys:
            if key in value:
                missing_paths += find_missing_keys(value[key], nested_schema, f"{prefix}{key}.")
            elif not pattern.endswith("?"):
                missing_paths.append(prefix + key)
    return missing_paths


def run_and_check_keys(command, run_command, arguments):
    """Returns `run_command(arguments)`, after asserting that its JSON outputs have the released keys of `command`."""
    output = run_command(arguments)
    schema = RELEASED_SCHEMAS[command]
    if command == "evaluate" and len(set(arguments.methods or ())) > 1:
        schema = MULTI_METHOD_EVALUATION_SUMMARY
    outputs = {"--json": json.loads(json.dumps(output[0]))}
    if command == "complete" and arguments.instance == "all":
        schema = None
    elif command == "physics" and "bodies" in output[0]:
        schema = make_schema("folder", bodies={"*": schema - {"folder"}})
    elif command == "complete" and arguments.output.is_dir():
        schema = make_schema("completed", "reused", "meshes", skipped=SKIPPED_FILE)
    elif command in FIT_REPORT_COMMANDS:
        outputs["NAME.fit.json"] = json.loads(select_report_path(arguments.output).read_bytes())
    for output_name, value in outputs.items():
        missing_paths = find_missing_keys(value, schema)
        assert not missing_paths, f"{output_name} of `axolotl {command}` lacks the released keys {missing_paths}"
    return output


def pytest_configure(config):
    """Wraps the `run_command` of every command in `run_and_check_keys`, for the rest of the test session."""
    monkeypatch = pytest.MonkeyPatch()
    config.add_cleanup(monkeypatch.undo)
    for command in COMMANDS:
        module = importlib.import_module(f"axolotl_jax.cli.commands.{command.replace('-', '_')}")
        monkeypatch.setattr(module, "run_command", partial(run_and_check_keys, command, module.run_command))


@pytest.fixture
def released_schemas():
    return RELEASED_SCHEMAS


@pytest.fixture
def run_with_key_check():
    return run_and_check_keys
