import csv

import pytest


@pytest.fixture(scope="session")
def small_sweep_flags():
    """Overrides for a fast sweep, at an image size for which other tests also compile the renderer."""
    return "--config.image_size=64", "--config.pictures=0"


@pytest.fixture(scope="session")
def read_result_rows():
    """A function that returns the rows of results.csv in a directory, without the nondeterministic `seconds`."""

    def read_rows(directory):
        with (directory / "results.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        return [{column: value for column, value in row.items() if column != "seconds"} for row in rows]

    return read_rows
