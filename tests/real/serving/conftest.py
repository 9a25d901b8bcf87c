import pytest
import tilefuse
from tilefuse.text import TextGenerator

from tests.real.serving.server import save_tiny_plan, serving


@pytest.fixture(scope="session")
def tiny_plan(tmp_path_factory):
    return save_tiny_plan(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def library(tiny_plan):
    """The same model without a server."""
    return TextGenerator(tilefuse.Generator(tilefuse.Plan.load(tiny_plan), threads=1, prefix_cache=False))


@pytest.fixture(scope="module")
def server(tiny_plan):
    with serving(tiny_plan) as started:
        yield started
