"""MM-IMDb: a folder with split.json, and each film's plots and genres in dataset/ID.json."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from uniter.importers.classification import MULTI_LABEL
from uniter.importers.flaws import Flaws
from uniter.importers.format import Example, Format, LeftOut, Note
from uniter.importers.json_arrays import read_object

# Those that Arevalo et al. (2017) report on. The files have a few rare ones more.
GENRES = frozenset(
    "Action Adventure Animation Biography Comedy Crime Documentary Drama Family Fantasy Film-Noir "
    "History Horror Music Musical Mystery Romance Sci-Fi Short Sport Thriller War Western".split()
)


def read(path: Path, _: Mapping[str, str]) -> Iterator[Example | LeftOut | Note]:
    path = path / "split.json" if path.is_dir() else path
    splits, flaws = read_object(path), Flaws(path)
    for split in splits.values:
        for id_ in splits.texts(split):
            with flaws:
                film = read_object(path.parent / "dataset" / f"{id_}.json")
                genres = film.texts("genres")
                plot = film.checked_text("plot", max(film.texts("plot"), key=len, default=""))
                yield from (f"Films that lose the genre {g}" for g in genres if g not in GENRES)
                yield {
                    "id": id_,
                    "text": plot,
                    "images": [f"{id_}.jpeg"],
                    "split": split,
                    "labels": [genre for genre in genres if genre in GENRES],
                }
    yield from flaws.left_out()


FORMAT = Format(read, MULTI_LABEL.targets)
