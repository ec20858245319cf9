"""Tests of `InputError` and the context managers that raise it."""

import logging
import pickle

import pytest

from axolotl_jax.cli import create_parser
from axolotl_jax.cli.messages import substitute_flags
from axolotl_jax.errors import InputError, NoSurfaceError, attribute_errors_to, wrap_read_errors


class PanicException(BaseException):
    """Has the name and the base class of the exception that a Rust extension raises."""


@pytest.fixture
def corrupt_path(tmp_path):
    path = tmp_path / "corrupt.laz"
    path.write_text("corrupt")
    return path


def test_input_error_keeps_its_type_and_fields_across_processes():
    with pytest.raises(InputError) as raised, attribute_errors_to("a.ply"), attribute_errors_to("a.ply"):
        raise NoSurfaceError("is too low", parameter="resolution")
    actual = pickle.loads(pickle.dumps(raised.value))
    assert (type(actual), actual.path, actual.parameter) == (NoSurfaceError, "a.ply", "resolution")
    assert str(actual) == "a.ply: `resolution` is too low"


def test_with_path_names_both_files():
    assert str(InputError("is empty", path="a.bin").with_path("a.gltf")) == "a.gltf: a.bin: is empty"


@pytest.mark.parametrize("error_type", [KeyError, PanicException])
def test_wrap_read_errors_converts_and_logs_parser_errors(corrupt_path, caplog, error_type):
    caplog.set_level(logging.DEBUG, "axolotl_jax")
    with pytest.raises(InputError, match="cannot be read as LAZ") as raised, wrap_read_errors(corrupt_path, "LAZ"):
        raise error_type
    assert raised.value.path == corrupt_path
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("error_type", [MemoryError, KeyboardInterrupt, SystemExit])
def test_wrap_read_errors_propagates_errors_unrelated_to_the_file(corrupt_path, error_type):
    with pytest.raises(error_type), wrap_read_errors(corrupt_path, "LAZ"):
        raise error_type


def test_substitute_flags_replaces_only_the_parameters_of_the_command():
    flags = create_parser().parse_args(["complete", "in.npz", "-o", "out.glb"]).parameter_flags
    actual = substitute_flags("set `depth_scale` and `mask`, not `workdir`", flags)
    assert actual == "set --depth-scale and --mask, not `workdir`"
