import pytest

from cbm_distributed.cluster import ray_session
from cbm_distributed.resources import Resources


@pytest.fixture(scope="package")
def cluster():
    with ray_session(Resources(workers=3, cpus_per_worker=1, gpus_per_worker=0)):
        yield
