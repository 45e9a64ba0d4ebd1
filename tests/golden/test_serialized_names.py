"""Names that are stored on disk or exchanged between processes, and so outlive a rename in the source."""

import contextlib
import dataclasses
import importlib
import itertools
import json
import pkgutil
import sqlite3

import msgspec
import pytest

import lever
from lever.common.errors import Reason
from lever.config import load_config
from lever.daemon.app import build_app
from lever.protocol.admin.registry import METHODS_BY_ROUTE
from lever.store import database
from lever.store.evidence import store
from tests.golden.snapshots import SNAPSHOT_DIRECTORY, assert_matches_snapshot


def list_struct_types(base_type=msgspec.Struct):
    for struct_type in base_type.__subclasses__():
        if struct_type.__module__.startswith("lever."):
            yield struct_type
        yield from list_struct_types(struct_type)


@pytest.fixture(scope="module")
def encoded_field_sets():
    """The encoded field names of every struct in the package."""
    for module in pkgutil.walk_packages(lever.__path__, "lever."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return [set(struct_type.__struct_encode_fields__) for struct_type in list_struct_types()]


SERIALIZED_FIELDS = json.loads((SNAPSHOT_DIRECTORY / "serialized-fields.json").read_text())


@pytest.mark.parametrize("format_name", SERIALIZED_FIELDS)
def test_serialized_format_keeps_field_names(encoded_field_sets, format_name):
    assert any(set(SERIALIZED_FIELDS[format_name]) <= fields for fields in encoded_field_sets)


def test_admin_routes_and_request_fields_match_snapshot(make_instance):
    with build_app(load_config(make_instance().root / "lever.yaml")) as app:
        assert set(app.dispatcher) == set(METHODS_BY_ROUTE)
    routes = {
        route: sorted(field.name for field in dataclasses.fields(method.request_type))
        for route, method in METHODS_BY_ROUTE.items()
    }
    assert_matches_snapshot("admin-routes.json", routes)


def test_refusal_reasons_match_snapshot():
    assert_matches_snapshot("refusal-reasons.json", sorted(reason.value for reason in Reason))


@pytest.mark.parametrize(("name", "migrations"), [("lever", database.MIGRATIONS), ("evidence", store.MIGRATIONS)])
def test_database_columns_match_snapshot(name, migrations):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        for statement in itertools.chain.from_iterable(migrations):
            connection.execute(statement)
        rows = connection.execute(
            "SELECT t.name, group_concat(c.name, ' ') FROM sqlite_master t, pragma_table_info(t.name) c"
            " WHERE t.type = 'table' GROUP BY t.name"
        )
        assert_matches_snapshot(f"columns-{name}-db.json", dict(rows))
