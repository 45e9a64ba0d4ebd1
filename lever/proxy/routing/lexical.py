"""BM25 ranking with SQLite's FTS5. A message is passed only as individually quoted words, never as query syntax."""

import functools
import sqlite3
import weakref
from collections.abc import Sequence

from lever.common.limits.router import MAX_MESSAGE_WORDS
from lever.proxy.routing.items import SearchDocument
from lever.proxy.routing.tokenizer import expand_query_terms, split_identifier, tokenize

# the weight of a match in each field
_NAME_WEIGHT, _DESCRIPTION_WEIGHT, _PARAMETERS_WEIGHT, _TOOL_WEIGHT = 4.0, 1.0, 0.3, 0.3
_PREFIX_CHARS = 4  # a common prefix relates words that stemming misses: finance, financial
_PREFIX_WEIGHT = 0.5
_MIN_ROWS = 32

Scores = dict[int, float]  # by document index; an absent document scores 0


class LexicalIndex:
    """A BM25 index over documents. Not thread-safe."""

    def __init__(self, documents: Sequence[SearchDocument]) -> None:
        fields = [_tokenize_fields(document) for document in documents]
        self._stem_table = _FtsTable("porter unicode61", fields)
        self._prefix_table = _FtsTable("unicode61", [[_get_prefixes(field) for field in row] for row in fields])

    def score_texts(self, texts: Sequence[str]) -> list[Scores]:
        """Score the documents against each of `texts`. BM25 is a sum over words, so a repeated word is looked
        up once.
        """
        match_stem, match_prefix = functools.cache(self._stem_table.match), functools.cache(self._prefix_table.match)
        rows = []
        for text in texts:
            row: Scores = {}
            tokens = _truncate_middle(expand_query_terms(text))
            if any(map(match_stem, tokens)):  # a prefix match alone is too weak
                for word in tokens:
                    for index, score in match_stem(word):
                        row[index] = row.get(index, 0.0) + score
                for prefix in _get_prefixes(tokens):
                    for index, score in match_prefix(prefix):
                        row[index] = row.get(index, 0.0) + _PREFIX_WEIGHT * score
            rows.append(row)
        return rows


class _FtsTable:
    def __init__(self, tokenizer: str, rows: list[list[list[str]]]) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        # FTS5 gives no weight to a word in half of the rows, which among a few items is any word. Filler prevents that.
        filler = [[[], ["the"] * 8, [], []]] * max(0, _MIN_ROWS - len(rows))
        with self._database as database:
            database.execute(
                "CREATE VIRTUAL TABLE items USING fts5(name, description, parameters, tool,"
                f" content='', tokenize='{tokenizer} remove_diacritics 2')"
            )
            database.executemany(
                "INSERT INTO items (rowid, name, description, parameters, tool) VALUES (?, ?, ?, ?, ?)",
                ((index, *map(" ".join, row)) for index, row in enumerate(rows + filler)),
            )
        self._row_count = len(rows)

    def match(self, word: str) -> list[tuple[int, float]]:
        query = "SELECT rowid, -bm25(items, ?, ?, ?, ?) FROM items WHERE items MATCH ? AND rowid < ?"
        return self._database.execute(
            query, (_NAME_WEIGHT, _DESCRIPTION_WEIGHT, _PARAMETERS_WEIGHT, _TOOL_WEIGHT, f'"{word}"', self._row_count)
        ).fetchall()


def _get_prefixes(tokens: list[str]) -> list[str]:
    return [word[:_PREFIX_CHARS] for word in tokens]


def _truncate_middle(tokens: list[str]) -> list[str]:
    return (
        tokens
        if len(tokens) <= MAX_MESSAGE_WORDS
        else tokens[: MAX_MESSAGE_WORDS // 2] + tokens[-MAX_MESSAGE_WORDS // 2 :]
    )


def _tokenize_fields(document: SearchDocument) -> list[list[str]]:
    texts = (
        document.op,
        document.description,
        document.parameters,
        f"{split_identifier(document.tool)} {document.instructions}",
    )
    return [tokenize(text) for text in texts]
