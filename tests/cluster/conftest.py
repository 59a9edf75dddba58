import itertools

import pytest

from tests.cluster.databases import Postgres, query

_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as postgres:
        yield postgres.start()


@pytest.fixture
def database(postgres):
    """The URL of an empty database."""
    name = f"test{next(_numbers)}"
    query(postgres.url, f"CREATE DATABASE {name}")
    return f"{postgres.url.removesuffix('postgres')}{name}"


@pytest.fixture
def node(serve, tmp_path):
    def node(storage, config="", **options):
        return serve(
            f'storage = "{storage}"\nkeepalive = 1\n{config}', folder=tmp_path / str(next(_numbers)), **options
        )

    return node
