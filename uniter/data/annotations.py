"""Streams the records of big JSON annotation files, and leaves out the few that are flawed."""

import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import ijson

from uniter.data.tables import Row
from uniter.data.text_files import open_json
from uniter.errors import UniterError

logger = logging.getLogger(__name__)

# More flaws than this number plus this share of the records mean a wrong file, format or option.
MAX_FLAWS, MAX_FLAWED_SHARE = 20, 0.1


class Record(Row):
    """An object in a JSON file, which may hold further records. `place` names the file and key."""

    def __init__(self, place: str, values: Any) -> None:
        if not isinstance(values, dict):
            raise UniterError(f"{place} is not an object. Is this the right file and format?")
        super().__init__(place, values)

    def is_empty(self, name: str) -> bool:
        """Tell whether a value is null or blank. Unlike `has`, this refuses a missing key."""
        return self[name] is None or not self.has(name)

    def records(self, name: str) -> Iterator["Record"]:
        for number, item in enumerate(self.items(name)):
            yield Record(f"{self.place}.{name}[{number}]", item)


def read_array(path: Path, key: str = "") -> Iterator[Record]:
    """Yield the objects of the array under a top-level key, or of the array that is the file."""
    count, place = 0, f"{path}, {key}"
    with open_json(path) as file:
        for item in ijson.items(file, f"{key}.item".lstrip("."), use_float=True):
            yield Record(f"{place}[{count}]", item)
            count += 1
    if not count:
        raise _lists_no(path, repr(key) if key else "records")


def read_object(path: Path) -> Record:
    """Read the whole of a small file."""
    with open_json(path) as file:
        [values] = ijson.items(file, "", use_float=True)
    return Record(str(path), values)


def read_value(path: Path, key: str) -> Any:
    """Return the value of a top-level key, or None."""
    with open_json(path) as file:
        return next(ijson.items(file, key), None)


def first_key(path: Path, keys: Collection[str]) -> str:
    """Return whichever of these top-level keys comes first in the file."""
    with open_json(path) as file:
        for prefix, _, _ in ijson.parse(file):
            if prefix in keys:
                return prefix
    raise _lists_no(path, " or ".join(keys))


def _lists_no(path: Path, missing: str) -> UniterError:
    return UniterError(f"{path} lists no {missing}. Is this the right file and format?")


class SourceError(UniterError):
    """A problem that shows in one record, but puts its whole source in doubt."""


class Flaws:
    """Counts the flawed records of a source. Read each record in `with flaws:`, then `report`.

    A `UniterError` in the block leaves that record out, unless it is a `SourceError` or such errors
    are the rule.
    """

    def __init__(self, source: Path | str) -> None:
        self._source = source
        self._records = self._flawed = 0
        self._first_errors: list[UniterError] = []

    def __enter__(self) -> None:
        self._records += 1

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, UniterError) or isinstance(error, SourceError):
            return False
        self._flawed += 1
        if len(self._first_errors) < MAX_FLAWS:
            self._first_errors.append(error)
        if self._flawed > MAX_FLAWS + MAX_FLAWED_SHARE * self._records:
            raise SourceError(
                f"{self._flawed:,} of the first {self._records:,} records of {self._source} are "
                f"flawed, which is too many to leave out. {self._first_errors[0]}"
            ) from error
        return True

    def report(self) -> int:
        """Name the first flaws and return their number, or raise one if no record was sound."""
        if self._flawed and self._flawed == self._records:
            raise self._first_errors[0]
        for error in self._first_errors:
            logger.warning("Left out: %s", error)
        if unnamed := self._flawed - len(self._first_errors):
            logger.warning("Left out %s more flawed records of %s.", f"{unnamed:,}", self._source)
        return self._flawed


class CocoImages[Value]:
    """An index of the images in a file with COCO's layout. It holds what `keep` takes from each."""

    def __init__(self, path: Path, keep: Callable[[Record], Value]) -> None:
        self._images: dict[str, Value] = {}
        flaws, ambiguous = Flaws(path), set()
        for image in read_array(path, "images"):
            with flaws:
                id_, kept = image.text("id"), keep(image)
                if self._images.setdefault(id_, kept) != kept:
                    ambiguous.add(id_)
                    raise image.error(f"another image has the id {id_}. Make the ids unique.")
        flaws.report()
        for id_ in ambiguous:
            del self._images[id_]

    def of(self, annotation: Record) -> Value:
        if (id_ := annotation.text("image_id")) not in self._images:
            raise annotation.error(
                f"no image has the id {id_}. Add the image, or delete the annotation."
            )
        return self._images[id_]


def name_and_size(image: Record) -> tuple[str, tuple[int, int]]:
    size = image.integer("width", minimum=1), image.integer("height", minimum=1)
    return image.text("file_name"), size


def is_coco(path: Path) -> bool:
    """Tell a file in COCO's layout from a table in JSON."""
    try:
        return ".json" in path.name.lower() and bool(first_key(path, ["images"]))
    except UniterError:
        return False
