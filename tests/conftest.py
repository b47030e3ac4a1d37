import os
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from harness import Fleet

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin as each command starts
settings.register_profile(
    "quick", max_examples=15, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def fleet():
    with closing(Fleet()) as fleet:
        yield fleet
