"""Tests of config files, overrides, and the flags that are derived from dataclasses."""

import pickle
from dataclasses import fields, replace

import pytest

from axolotl_jax.cli import create_parser
from axolotl_jax.cli.capture_arguments import get_read_options
from axolotl_jax.cli.field_arguments import get_field_values
from axolotl_jax.configs import load_config
from axolotl_jax.errors import InputError
from axolotl_jax.eval.config import SweepConfig
from axolotl_jax.models.config import SamplingConfig

CONFIG_TEMPLATE = """from axolotl_jax.configs import quick

def get_config(argument="0"):
    config = quick.get_config()
    {}
    return config
"""


def write_config(path, statement):
    path.parent.mkdir(exist_ok=True)
    path.write_text(CONFIG_TEMPLATE.format(statement))
    return str(path)


def parse_complete_arguments(text):
    return create_parser().parse_args(f"complete in.npz -o out.glb {text}".split())


def test_load_config_passes_the_argument(tmp_path):
    path = write_config(tmp_path / "a:b" / "my.py", "config.seed = len(argument)")
    assert load_config(SweepConfig, f"{path}:x=1,y:2").seed == 7
    assert load_config(SweepConfig, path).seed == 1


def test_load_config_imports_the_neighbor_of_each_file(tmp_path):
    for seed in (3, 4):
        write_config(tmp_path / str(seed) / "base.py", f"config.seed = {seed}")
        path = write_config(tmp_path / str(seed) / "my.py", "import base; config = base.get_config()")
        assert load_config(SweepConfig, path).seed == seed


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("config.sampels = 3", "`sampels` is an unknown config field; did you mean 'samples'?"),
        ("config.smapling.steps = 3", "`smapling` is an unknown config field; did you mean 'sampling'?"),
        ("config['sampling']['step'] = 3", "`step` is an unknown config field; did you mean 'steps'?"),
        ("config.unlock().sampling.step = 3", "`sampling.step` is an unknown config field; did you mean 'steps'?"),
        (
            "config.unlock().scenarios.mine = {'veiws': 3}",
            "`scenarios.mine.veiws` is an unknown config field; did you mean 'views'?",
        ),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("config.seed = = 3", "SyntaxError"),
    ],
)
def test_load_config_reports_the_file_and_line(tmp_path, statement, expected):
    path = write_config(tmp_path / "my.py", statement)
    with pytest.raises(InputError) as raised:
        load_config(SweepConfig, path)
    assert str(raised.value).startswith(f"{path}:5: {expected}")


def test_load_config_reports_an_error_in_the_neighbor(tmp_path):
    neighbor_path = write_config(tmp_path / "base.py", "config.sede = 3")
    with pytest.raises(InputError) as raised:
        load_config(SweepConfig, write_config(tmp_path / "my.py", "import base; base.get_config()"))
    assert raised.value.path == f"{neighbor_path}:5"


def test_paper_sweep_accepts_the_fast_preset(nano_model):
    config = load_config(SweepConfig, "table1", {"sampling.preset": "fast"})
    sampling = pickle.loads(pickle.dumps(config)).sampling
    actual = sampling.apply_to(nano_model).config.sampling
    assert (actual.steps, actual.guidance) == (17, 5.0)
    assert replace(sampling, preset=None).apply_to(nano_model).config.sampling.steps == 50


def test_every_sampling_field_has_a_flag():
    assert {field.name for field in fields(SamplingConfig)} <= parse_complete_arguments("").parameter_flags.keys()


def test_derived_flags_parse_to_the_field_types():
    arguments = parse_complete_arguments("--no-denoising --steps 9 --guidance-interval 0 .5 --instance 0x10 --view 0")
    expected = {"denoising": False, "steps": 9, "guidance_interval": [0, 0.5]}
    assert get_field_values(arguments, SamplingConfig) == expected
    assert get_read_options(arguments) == {"instance": 16, "view": 0}


@pytest.mark.parametrize("text", ["--steps 1", "--steps 2.5", "--guidance nan", "--guidance-interval 0 2"])
def test_derived_flags_enforce_the_field_limits(text, capsys):
    with pytest.raises(SystemExit):
        parse_complete_arguments(text)
    assert f"argument {text.split()[0]}" in capsys.readouterr().err
