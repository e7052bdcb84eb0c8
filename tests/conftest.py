import gc
from functools import cache
from itertools import count

import pytest
from hypothesis import settings

from onecard.pipeline.imports import lasting_imports

with lasting_imports():
    from tests.tiny import save_tiny_model
    from tests.workbench import Workbench

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each stage collects garbage, and would walk all that torch has imported.


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model of a family."""
    return cache(lambda family="llama", **changes: save_tiny_model(tmp_path_factory.mktemp(family), family, **changes))


@pytest.fixture
def job(tmp_path, model):
    numbers = count()

    def build(*stages, base=None, **options):
        return Workbench(tmp_path / f"job-{next(numbers)}", base or model(), stages, **options)

    return build
