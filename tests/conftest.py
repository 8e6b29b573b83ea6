import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings
from support import models, tiny
from support.server import Server

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files start first, and the unit tests fill the gaps at the end."""
    first = {item.path for item in items if item.get_closest_marker("starts_first")}
    items.sort(key=lambda item: item.path not in first)


@pytest.fixture(scope="session")
def small():
    return models.pulled(models.SMALL)


@pytest.fixture(scope="session")
def medium():
    return models.pulled(models.MEDIUM)


@pytest.fixture(scope="session")
def tiny_chat():
    return tiny.chat_model()


@pytest.fixture(scope="session")
def other_tiny_chat():
    return tiny.other_chat_model()


@pytest.fixture
def home():
    with models.scratch_folder() as folder:
        yield folder


@pytest.fixture
def serve(home):
    with contextlib.ExitStack() as servers:
        yield lambda *arguments, **options: servers.enter_context(
            Server(home, *arguments, **options)
        )
