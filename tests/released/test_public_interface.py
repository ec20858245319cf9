"""Fails if a released command, flag, choice, Python name or parameter is removed. Additions are allowed.

`public_interface.json` lists the interface of version 0.1.0. Extend it when a release adds to the interface.

- `commands`: the arguments of each command, as `--flag` or `--flag=choice|choice`. `#0` is the first positional.
- `signatures`: the parameters of each callable. Those before `*` must also keep their position.
- `members`: the attributes of each class.
- `read_options`, `sampling_options`: the keywords that `read` and `Model.with_sampling` accept through `**`.
- `configs`: the modules of `axolotl_jax.configs`.
"""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from ml_collections import ConfigDict

import axolotl_jax as ax
from axolotl_jax.cli import main

RELEASED_INTERFACE = json.loads(Path(__file__).with_name("public_interface.json").read_text())


def get_argument_choices(command):
    """Returns the choices of each argument of `command`, by flag or position. They are None if unrestricted."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        pytest.raises(SystemExit),
    ):
        main([command, "--help"])
    assert print_help.called, f"command {command!r} does not exist"
    actions = print_help.call_args.args[0]._actions
    positionals = [action for action in actions if not action.option_strings]
    named_actions = {f"#{index}": action for index, action in enumerate(positionals)}
    named_actions |= {flag: action for action in actions for flag in action.option_strings}
    return {
        name: None if action.choices is None else [str(choice) for choice in action.choices]
        for name, action in named_actions.items()
    }


def get_parameter_names(function):
    """Returns the names of the positional-or-keyword parameters of `function`, and of the keyword-only ones."""
    parameters = inspect.signature(function).parameters.values()
    return (
        [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD],
        [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY],
    )


def get_member_names(cls):
    """Returns the names of the attributes of `cls`, including dataclass fields without a default."""
    field_names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {*dir(cls), *field_names}


@pytest.mark.parametrize("command", RELEASED_INTERFACE["commands"])
def test_command_accepts_released_arguments(command):
    actual_choices = get_argument_choices(command)
    for argument in RELEASED_INTERFACE["commands"][command].split():
        name, _, expected_choices = argument.partition("=")
        assert name in actual_choices
        if actual_choices[name] is not None and expected_choices:
            assert set(expected_choices.split("|")) <= set(actual_choices[name]), name


@pytest.mark.parametrize("qualified_name", RELEASED_INTERFACE["signatures"])
def test_callable_accepts_released_parameters(qualified_name):
    expected_positional, _, expected_keyword_only = RELEASED_INTERFACE["signatures"][qualified_name].partition("*")
    actual_positional, actual_keyword_only = get_parameter_names(pkgutil.resolve_name(qualified_name))
    assert actual_positional[: len(expected_positional.split())] == expected_positional.split()
    assert set(expected_keyword_only.split()) <= {*actual_positional, *actual_keyword_only}


@pytest.mark.parametrize("qualified_name", RELEASED_INTERFACE["members"])
def test_class_has_released_members(qualified_name):
    expected = set(RELEASED_INTERFACE["members"][qualified_name].split())
    assert expected <= get_member_names(pkgutil.resolve_name(qualified_name))


def test_edit_result_has_mesh():
    assert "mesh" in get_member_names(typing.get_type_hints(ax.edit)["return"])


def test_read_accepts_released_options(tmp_path):
    np.save(tmp_path / "points.npy", np.eye(3))
    capture = ax.read(tmp_path / "points.npy", **RELEASED_INTERFACE["read_options"])
    np.testing.assert_array_equal(capture.points, np.eye(3))


def test_with_sampling_accepts_released_options():
    assert isinstance(ax.load("nano").with_sampling(**RELEASED_INTERFACE["sampling_options"]), ax.Model)


@pytest.mark.parametrize("config_name", RELEASED_INTERFACE["configs"].split())
def test_get_config_returns_config_dict(config_name):
    get_config = pkgutil.resolve_name(f"axolotl_jax.configs.{config_name}:get_config")
    assert isinstance(get_config(), ConfigDict)
