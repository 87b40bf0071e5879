import ast
import itertools

import pytest
import torch
from click.testing import CliRunner

from apex.pyprof.parse.parse import main as parse
from apexjit.profiling.markers import mark_everything


@pytest.fixture
def record(tmp_path):
    """Saves a trace of a function, as a user would after `nvtx.init()`, and returns its path."""
    numbers = itertools.count()

    def record(step, **options):
        path = tmp_path / f"trace{next(numbers)}.json"
        with mark_everything():
            step()
            with torch.profiler.profile(**{"record_shapes": True, **options}) as profiler:
                step()
        profiler.export_chrome_trace(str(path))
        return str(path)

    return record


@pytest.fixture
def parsed(record):
    """What `parse` prints about a function."""

    def parsed(step, **options):
        result = CliRunner().invoke(parse, [record(step, **options)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return list(map(ast.literal_eval, result.stdout.splitlines()))

    return parsed
