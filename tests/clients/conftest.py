"""These tests need packages of their own, so they are collected only under tests/clients/run."""

import os

import pytest

from tests.e2e.server import Server

FOLDER = os.environ.get("SKIMD_TEST_CLIENTS")
collect_ignore_glob = [] if FOLDER else ["test_*.py"]


@pytest.fixture(scope="session")
def folder():
    return FOLDER


@pytest.fixture(scope="session")
def server(folder):
    with Server(folder, "--served-model-name", "real") as running:
        yield running
