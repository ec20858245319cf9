"""How `write_directory_atomically` treats the existing files of an output directory."""

import pytest

from axolotl_jax.errors import InputError
from axolotl_jax.filesystem import write_directory_atomically

EXPECTED_CONTENTS = {"a": "generated", "b": "generated", "unrelated": "unrelated"}


def write_output(directory, output_type, *file_names):
    with write_directory_atomically(directory, output_type) as temporary_directory:
        for file_name in file_names:
            (temporary_directory / file_name).write_text("generated")


def read_contents(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


@pytest.fixture
def output_directory(tmp_path):
    """A directory with a previous output of the files `a` and `b`, and one unrelated file."""
    (tmp_path / "unrelated").write_text("unrelated")
    write_output(tmp_path, "capture", "a", "b")
    return tmp_path


def test_write_directory_replaces_only_previous_output(output_directory):
    write_output(output_directory, "capture", "a")
    assert read_contents(output_directory) == {"a": "generated", "unrelated": "unrelated"}


def test_write_directory_refuses_to_overwrite_unrelated_file(output_directory):
    with pytest.raises(InputError, match="refusing to overwrite"):
        write_output(output_directory, "capture", "c", "unrelated")
    assert read_contents(output_directory) == EXPECTED_CONTENTS


def test_write_directory_rejects_different_output_type(output_directory):
    with pytest.raises(InputError, match="already contains an output of type 'capture'"):
        write_output(output_directory, "model", "c")
    assert read_contents(output_directory) == EXPECTED_CONTENTS
