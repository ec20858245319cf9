"""Registries of user-defined loss terms, observation regimes and condition encoders.

Configs and model directories store only the registered names. Nothing is ever imported because a stored file names it:
the user's own script, config file or `--plugin` flag must run the code that registers it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from axolotl_jax.errors import InputError, UnregisteredPluginError


@dataclass(frozen=True)
class Registry:
    """Implementations of one `component_type`, by name."""

    component_type: str
    implementations: dict[str, Any] = field(default_factory=dict)

    def register[Implementation](self, name: str) -> Callable[[Implementation], Implementation]:
        """Returns a decorator that registers a function or class as `name`, and replaces any earlier one."""
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"the name of a {self.component_type} must be a Python identifier, got {name!r}")

        def add_implementation(implementation: Implementation) -> Implementation:
            self.implementations[name] = implementation
            return implementation

        return add_implementation

    def get_implementation(self, name: str) -> Any:
        """Returns what was registered as `name`, or raises `UnregisteredPluginError`."""
        if name not in self.implementations:
            raise UnregisteredPluginError(
                f"the {self.component_type} {name!r} is not registered "
                f"(registered: {', '.join(self.implementations) or 'none'}); "
                "import the file that defines it in your script or config file"
            )
        return self.implementations[name]


LOSS_TERMS = Registry("loss term")
CUSTOM_REGIMES = Registry("regime")
CONDITION_ENCODERS = Registry("condition encoder")
