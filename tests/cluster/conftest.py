import pytest

from cbm_distributed.launch.cluster import ray_session
from cbm_distributed.launch.resources import Resources


@pytest.fixture(scope="package")
def cluster():
    with ray_session(Resources(workers=3, cpus_per_worker=1, gpus_per_worker=0)):
        yield
