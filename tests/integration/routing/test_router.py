"""The router, on a small catalogue: by words alone, then with the real model."""

import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lever.common.limits.router import MODEL_RETRY_DELAY_SECONDS
from lever.proxy.routing.items import SearchDocument
from lever.proxy.routing.router import Router, select_documents
from lever.proxy.routing.tokenizer import normalize_message, split_clauses
from lever.proxy.routing.vector_cache import VectorCache
from tests.support.programs import report_missing_program

OPS = [
    {"name": "getWeatherForecast", "description": "Temperature and rain for the days ahead"},
    {"name": "write_file", "description": "Put text in a file"},
    {"name": "read_file", "description": "Return the text of a file"},
    {"name": "send-mail", "description": "Deliver a letter", "inputSchema": {"properties": {"recipient": {}}}},
    {"name": "trains", "description": "查询火车票余票"},
    {"name": "translate", "description": "Переводит текст, résumé included"},
    {"name": "quote", "description": "The latest price of a company's stock"},
]
ITEMS = (
    *(SearchDocument.from_op("box", json.dumps(op).encode(), None) for op in OPS),
    SearchDocument.from_skill("baking", "Bread and cake"),
)


def rank_items(router, message, items=ITEMS, wait=False):
    return asyncio.run(router.rank(items, message, wait=wait))


def get_selected_ops(ranking, sensitivity="balanced", limit=8):
    return [item.op for item in select_documents(ranking, sensitivity, limit)]


@pytest.fixture(scope="module")
def lexical_router(tmp_path_factory):
    with contextlib.closing(Router(tmp_path_factory.mktemp("cache"), use_model=False)) as router:
        yield router


@pytest.fixture(scope="module")
def hybrid_router(tmp_path_factory):
    with contextlib.closing(Router(tmp_path_factory.mktemp("cache"))) as router:
        if warning := rank_items(router, "", wait=True).fallback_reason:
            report_missing_program(warning)
        yield router


@pytest.mark.parametrize(
    ("message", "op"),
    [
        ("What is the WEATHER?", "getWeatherForecast"),
        ("forecasts", "getWeatherForecast"),
        ("save it to ~/stock/prices.md", "write_file"),
        ("change the recipient", "send-mail"),
        ("我想买火车票", "trains"),
        ("ТЕКСТ", "translate"),
        ("resume", "translate"),
        ("a cake, please", "baking"),
        ('NOT name: "rain* OR (NEAR/2 ^\x00\ud800', "getWeatherForecast"),
        pytest.param("lorem " * 1_000_000 + "rain", "getWeatherForecast", id="huge"),
    ],
)
def test_words_find_an_item(lexical_router, message, op):
    ranking = rank_items(lexical_router, message)
    assert (get_selected_ops(ranking)[0], ranking.method, len(ranking.ranked)) == (op, "fts5", len(ITEMS))
    assert "`routing` extra" in ranking.fallback_reason


@pytest.mark.parametrize("message", ["", " \n", "thank you!", "zebra", '"*'])
def test_a_message_that_matches_nothing_offers_nothing(lexical_router, message):
    assert get_selected_ops(rank_items(lexical_router, message), "generous") == []


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(message=st.text())
def test_any_message_ranks_every_item_best_first(lexical_router, message):
    scores = [score for _, score in rank_items(lexical_router, message).ranked]
    assert len(scores) == len(ITEMS)
    assert scores == sorted(scores, reverse=True)


def test_sensitivity_and_the_limit_narrow_the_offer(lexical_router):
    ranking = rank_items(lexical_router, "read the file")
    assert get_selected_ops(ranking, "lean") == get_selected_ops(ranking, "generous", 1) == ["read_file"]
    assert get_selected_ops(ranking, "generous") == ["read_file", "write_file"]


def test_only_the_given_items_are_ranked(lexical_router):
    assert get_selected_ops(rank_items(lexical_router, "read the file", ITEMS[:2])) == ["write_file"]
    assert rank_items(lexical_router, "read the file", ()).ranked == []


def test_parts_of_a_definition_that_have_the_wrong_type_are_left_out():
    definition = b'{"name": "x", "description": 3, "annotations": [], "inputSchema": {"properties": {"a": true}}}'
    assert SearchDocument.from_op("box", definition, None) == SearchDocument("box", "x", "", "a ")


def test_a_message_splits_into_steps():
    steps = split_clauses(normalize_message("Read https://example.com/a?b=1 and save it to ~/out/a.docx."))
    assert steps == ["Read example.com web page URL", "save it to Word document file."]


def test_the_model_finds_what_words_miss(lexical_router, hybrid_router):
    message = "Should I take an umbrella?"
    assert get_selected_ops(rank_items(lexical_router, message)) == []
    ranking = rank_items(hybrid_router, message)
    assert (get_selected_ops(ranking)[0], ranking.method, ranking.fallback_reason) == (
        "getWeatherForecast",
        "hybrid",
        None,
    )


def test_embedding_model_handles_few_items_and_unusual_messages(hybrid_router):
    assert get_selected_ops(rank_items(hybrid_router, "is it sunny\ud800\x00 " * 100_000, ITEMS[:1], wait=True)) == [
        "getWeatherForecast"
    ]
    assert rank_items(hybrid_router, "rain", (), wait=True).ranked == []
    assert get_selected_ops(rank_items(hybrid_router, ""), "generous") == []


def test_vectors_are_computed_once_and_again_if_the_cache_is_damaged(hybrid_router, tmp_path):
    def restart(items):
        with contextlib.closing(Router(tmp_path)) as router:
            return rank_items(router, "umbrella", items, wait=True)

    expected = restart(ITEMS)
    saved = (tmp_path / "vectors.db").read_bytes()
    assert restart(ITEMS) == expected
    assert (tmp_path / "vectors.db").read_bytes() == saved

    (tmp_path / "vectors.db").write_bytes(b"junk" * 1000)
    assert restart(ITEMS) == expected
    assert (
        get_selected_ops(restart((*ITEMS[1:], SearchDocument("box", "quote", "Shelter from a downpour"))))[0] == "quote"
    )


def test_an_altered_vector_is_a_miss(tmp_path):
    cache = VectorCache(tmp_path)
    cache.write({b"a": b"one", b"b": b"two"})
    with contextlib.closing(sqlite3.connect(tmp_path / "vectors.db")) as database, database:
        database.execute("UPDATE vectors SET vector = ? WHERE key = ?", (b"six", b"b"))
    assert VectorCache(tmp_path).read([b"a", b"b"]) == {b"a": b"one"}


def test_benchmark_falls_back_to_lexical_ranking_with_a_warning(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(OPS))
    (tmp_path / "queries.jsonl").write_text('{"query": "rain", "relevant": ["getWeatherForecast", "quote"]}\r\n\r\n')
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "bench.routing", tmp_path]
    output = subprocess.run(command, env=offline, capture_output=True, text=True, check=True).stdout
    assert "balanced 0.500 of 1.0" in output
    assert "Matching by words only" in output


def test_importing_the_router_loads_nothing_heavy():
    code = (
        "import sys, lever.proxy.routing.router; print({'numpy', 'onnxruntime', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_failed_download_is_tried_again_later(hybrid_router, tmp_path, monkeypatch):
    def hub_is_down(*_, **__):
        raise OSError("/a/host/path")

    with contextlib.closing(Router(tmp_path)) as router:
        with monkeypatch.context() as outage:
            outage.setattr("lever.proxy.routing.embeddings.hf_hub_download", hub_is_down)
            ranking = rank_items(router, "rain", wait=True)
        assert (get_selected_ops(ranking), ranking.method) == (["getWeatherForecast"], "fts5")
        assert "could not be downloaded" in ranking.fallback_reason
        assert "/a/host/path" not in ranking.fallback_reason
        assert rank_items(router, "rain", wait=True).method == "fts5"

        later = time.monotonic() + MODEL_RETRY_DELAY_SECONDS
        monkeypatch.setattr("lever.proxy.routing.router.time", SimpleNamespace(monotonic=lambda: later))
        assert rank_items(router, "rain", wait=True).method == "hybrid"
