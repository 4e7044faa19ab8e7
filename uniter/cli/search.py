"""Find the photos that fit a text, or the captions that fit a photo."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uniter.cli import one_input
from uniter.cli.tables import add_encoding_argument, printable
from uniter.errors import UniterError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Without MODEL, SigLIP searches zero-shot, and --weights may name another one."
    add = parser.add_argument
    add("--top", type=int, default=5, metavar="N", help="hits for each query (default: 5)")
    add("--shortlist", type=int, metavar="N", help="to rerank; 0 for all (default: the model's)")
    add("--index", type=Path, metavar="DIR", help="where to keep it (default: in your cache)")
    add("--json", action="store_true", help="print a line of JSON for each query")

    add = parser.add_argument_group("photos for a text").add_argument
    add("--images", type=Path, metavar="DIR", help="a folder of photos, or a feature store")
    add("--text", action="append", help="what to look for; repeat it for several")

    group = parser.add_argument_group("captions for a photo")
    add = group.add_argument
    add("--captions", type=Path, metavar="FILE", help="one on each line, or a table")
    add("--image", action="append", metavar="FILE", help="the photo; repeat it for several")
    add("--column", metavar="caption=HEADING", help="the table's heading for its captions")
    add_encoding_argument(group)
    add("--features", type=Path, metavar="DIR", help="a store, of which --image is a key")
    one_input.add_model_arguments(parser, optional=True)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    if arguments.captions:
        from uniter.inference.caption_file import CaptionFile

        columns = one_input.name_value_pairs(arguments.column and [arguments.column])
        captions = CaptionFile(arguments.captions, columns, arguments.encoding)
    # transformers imports Accelerate wherever it finds it, and a search has no use for it.
    sys.modules.setdefault("accelerate", None)  # type: ignore[arg-type]
    from uniter.inference.search import CaptionSearch, PhotoSearch, Search

    model, options = arguments.model, one_input.model_options(arguments)
    if model is None and arguments.features:
        options["features"] = arguments.features
    if arguments.captions:
        search: Search = CaptionSearch(model, captions, arguments.index, **options)
    else:
        search = PhotoSearch(model, arguments.images, arguments.index, **options)
    names = queries = arguments.text or arguments.image
    if arguments.features:
        queries = search.scorer.finder.look_up([arguments.features], names)
    for number, (name, query) in enumerate(zip(names, queries, strict=True)):
        ranking = search(query, arguments.top, arguments.shortlist, refresh=number == 0)
        if arguments.json:
            print(json.dumps({"query": name} | asdict(ranking)), flush=True)
        else:
            print("\n" * (number > 0) + _report(name, ranking, search.kind), flush=True)
    if search.index.folder.exists():
        print(f"The index is in {search.index.folder}", file=sys.stderr)


def _check(arguments: argparse.Namespace) -> None:
    """Refuse what can be refused before the seconds that torch takes to import."""
    names = ("images", "text", "captions", "image", "column", "features")
    used = {name for name in names if getattr(arguments, name) is not None}
    if used != {"images", "text"} and used - {"column", "features"} != {"captions", "image"}:
        raise UniterError(
            "Give --images DIR with --text TEXT, or --captions FILE with --image FILE."
        )
    for name in ("tokenizer", "detector", "allow_other_detector"):
        if arguments.model is None and getattr(arguments, name):
            raise UniterError(
                f"--{name.replace('_', '-')} needs a MODEL. Name one, or leave the option out to "
                "search with SigLIP."
            )
    one_input.check_paths(arguments, arguments.images, arguments.captions)


def _report(query: str, ranking: Any, kind: str) -> str:
    shortlist = ranking.shortlist
    how = f"reranked a shortlist of {shortlist:,} from" if shortlist else "scored all"
    lines = [f"{query} ({how} {ranking.searched:,} {kind})"]
    for hit in ranking.hits:
        item = hit["image"] if "image" in hit else f"{hit['caption']} (line {hit['line']})"
        lines.append(f"{hit['score']:8.3f}  {item}")
    return "\n".join(map(printable, lines))
