import itertools

import pytest

from tests.cluster.databases import Postgres, query

_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as postgres:
        yield postgres.start()


@pytest.fixture
def database_in(postgres):
    """Makes an empty database in some encoding, and gives its URL."""

    def database_in(encoding):
        name = f"test{next(_numbers)}"
        query(postgres.url, f"CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' ENCODING '{encoding}'")
        return f"{postgres.url.removesuffix('postgres')}{name}"

    return database_in


@pytest.fixture
def database(database_in):
    return database_in("UTF8")


@pytest.fixture
def node(serve, tmp_path):
    def node(storage, config="", **options):
        return serve(
            f'storage = "{storage}"\nkeepalive = 1\n{config}', folder=tmp_path / str(next(_numbers)), **options
        )

    return node
