"""Score the router on a data directory: `python -m bench.routing FOLDER`. docs/routing-quality.md has the format."""

import argparse
import asyncio
import dataclasses
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import msgspec

from lever.proxy.routing.items import SearchDocument
from lever.proxy.routing.router import Router, select_documents

TOP_K = 8
SENSITIVITIES = ("lean", "balanced", "generous")


class Query(msgspec.Struct):
    query: str
    relevant: set[str]
    kind: str = "all"


def read_dataset(directory: Path) -> tuple[tuple[SearchDocument, ...], list[Query]]:
    """The catalogue as the ops of one tool, so that servers' names give no hint, and the queries that have labels."""
    definitions = msgspec.json.decode((directory / "tools.json").read_text("utf-8-sig"), type=list[msgspec.Raw])
    queries = msgspec.json.Decoder(Query).decode_lines((directory / "queries.jsonl").read_text("utf-8-sig"))
    return tuple(SearchDocument.from_op("all", definition) for definition in definitions), [
        query for query in queries if query.relevant
    ]


def repeat_items(items: tuple[SearchDocument, ...], count: int) -> tuple[SearchDocument, ...]:
    """The catalogue, repeated under other tools' names until it has this many ops."""
    copies = (dataclasses.replace(item, tool=f"copy{copy}") for copy in itertools.count() for item in items)
    return tuple(itertools.islice(copies, count))


async def print_report(router: Router, items: tuple[SearchDocument, ...], queries: list[Query]) -> None:
    first = await router.rank(items, "", wait=True)
    rows: dict[str, list[list[float]]] = defaultdict(list)
    for query in queries:
        start = time.perf_counter()
        ranking = await router.rank(items, query.query)
        row = [
            1000 * (time.perf_counter() - start),
            compute_recall(query, [item for item, _ in ranking.ranked[:TOP_K]]),
        ]
        for sensitivity in SENSITIVITIES:
            chosen = select_documents(ranking, sensitivity, TOP_K)
            row += [compute_recall(query, chosen), len(chosen)]
        rows[query.kind].append(row)
    for kind, kind_rows in rows.items():
        times, top, *selection_columns = zip(*kind_rows, strict=True)
        means = [statistics.fmean(column) for column in selection_columns]
        print(
            f"{first.method:6} {kind:6} {len(kind_rows)} queries, {len(items)} ops:",
            f"recall@{TOP_K} {statistics.fmean(top):.3f}"
            f" | median {statistics.median(times):.1f} ms, slowest {max(times):.1f}",
            *(
                f"| {name} {means[2 * index]:.3f} of {means[2 * index + 1]:.1f}"
                for index, name in enumerate(SENSITIVITIES)
            ),
        )


def compute_recall(query: Query, items: list[SearchDocument]) -> float:
    return len(query.relevant & {item.op for item in items}) / len(query.relevant)


async def run_benchmark(items: tuple[SearchDocument, ...], queries: list[Query]) -> None:
    for use_model in (False, True):
        with tempfile.TemporaryDirectory() as cache:
            router = Router(Path(cache), use_model=use_model)
            try:
                if use_model and (warning := (await router.rank(items, "", wait=True)).fallback_reason):
                    print(warning)
                else:
                    await print_report(router, items, queries)
            finally:
                router.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.routing", description="Score the router.")
    parser.add_argument("directory", type=Path, help="holds tools.json and queries.jsonl")
    parser.add_argument("--ops", type=int, help="repeat or cut the catalogue to this size; only the times then count")
    arguments = parser.parse_args()
    try:
        items, queries = read_dataset(arguments.directory)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        parser.error(f"cannot read tools.json and queries.jsonl in {arguments.directory}: {error}")
    if not items or not queries:
        parser.error(f"{arguments.directory} needs at least one op and one query with labels")
    asyncio.run(run_benchmark(repeat_items(items, arguments.ops) if arguments.ops else items, queries))


if __name__ == "__main__":
    main()
