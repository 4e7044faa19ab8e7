"""What the files that a run's config names hold, as hashes that do not depend on where they lie."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from uniter.config import find_config
from uniter.data.cache import LARGE, shared_table
from uniter.data.examples import ExampleTable, canonical_split
from uniter.data.image_keys import match_keys
from uniter.data.store import FeatureStore
from uniter.errors import UniterError
from uniter.files import read_json, sha256
from uniter.loading.parts import ModelSettings, load_tokenizer, start_source
from uniter.model.checkpoint import model_files
from uniter.train.config import DataSettings, TrainConfig


def identify_inputs(config: TrainConfig) -> dict[str, str]:
    """Return a hash for each dotted key of the config that names something the run reads.

    A start model that cannot be found has none: a finished run does not need it any more.
    """
    inputs = dict(_identify_start(config.model, any(d.features for d in config.data_sets())))
    for key, value in getattr(config, "task", ()):
        if isinstance(value, Path) and value.is_file():
            inputs[f"task.{key}"] = sha256(value)
    for prefix, settings in data_sections(config).items():
        table = ExampleTable(settings.examples)
        stores = (_identify_store(FeatureStore(f), table, settings) for f in settings.features)
        inputs |= {f"{prefix}.examples": table.digest, f"{prefix}.features": " ".join(stores)}
    return inputs


def data_sections(config: Any) -> dict[str, DataSettings]:
    """Return each data set by its dotted key."""
    if isinstance(config.data, dict):
        return {f"data.{name}": settings for name, settings in config.data.items()}
    return {"data": config.data}


def _identify_start(settings: ModelSettings, has_features: bool) -> Iterator[tuple[str, str]]:
    def weights() -> object:
        source = start_source(settings, has_features)
        return source and list(map(sha256, model_files(source)))

    def sizes() -> object:
        is_used = not start_source(settings, has_features)
        return is_used and read_json(find_config("model", settings.preset))

    def words() -> object:
        tokenizer = load_tokenizer(settings) if has_features else None
        return tokenizer and [tokenizer.get_vocab(), getattr(tokenizer, "do_lower_case", None)]

    parts: dict[str, Callable[[], object]] = {
        "model.checkpoint": weights,
        "model.preset": sizes,
        "model.tokenizer": words,
    }
    for key, read in parts.items():
        try:
            content = read()
        except (UniterError, OSError):
            continue
        if content:
            yield key, xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _identify_store(store: FeatureStore, table: ExampleTable, settings: DataSettings) -> str:
    """Hash the images that the run reads, so that the store may gain others meanwhile."""
    named = map(canonical_split, [*settings.train_split, settings.validation_split or ""])
    splits = sorted(set(named).intersection(table.splits))

    def work_out() -> pa.Table:
        names = pc.unique(table.column("images", table.rows(splits)).flatten())
        rows = match_keys(names, store.keys, table.image_names)
        # Their order in the store decides the order of training.
        used, places = np.unique(rows, return_inverse=True)
        manifest = json.dumps(store.manifest.model_dump(), sort_keys=True)
        digest = xxhash.xxh3_128(manifest.encode() + places.astype("<i8").tobytes())
        for values in (*store.checksums.values(), store.sizes):
            digest.update(values[used[used >= 0]].tobytes())
        return pa.table({"hash": [digest.hexdigest()]})

    facts = table.digest, splits, store.version, store.manifest.model_dump()
    return shared_table("identities", facts, work_out, len(store) >= LARGE)["hash"][0].as_py()
