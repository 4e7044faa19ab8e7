"""`uniter check`: tells a config from a store, checks it, and reports what was found."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uniter.config import CONFIGS, Url, locate
from uniter.data.store.format import MANIFEST
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.train.checks import Findings
from uniter.train.checks.dry_run import DryRun
from uniter.train.checks.leaks import Leak
from uniter.train.checks.stores import compare_stores, read_store
from uniter.train.config import FinetuneConfig, PretrainConfig
from uniter.train.config_file import load_config, parse_yaml

FORMAT_VERSION = 1


def check(
    target: str, rest: Sequence[str] = (), quick: bool = False, leaks: str | Path | None = None
) -> dict[str, Any]:
    """Check a config with its overrides, or one store, or two.

    Args:
        quick: read only a sample of each store.
        leaks: a folder for each data set's list of training images that evaluation has too.
    """
    place = locate(target)
    if isinstance(place, Url) or _is_store(place):
        if len(rest) > 1 or leaks:
            raise UniterError("Give one store or two. Overrides and --leaks go with a config.")
        findings = Findings()
        facts = _check_stores([place, *map(locate, rest)], findings, quick)
    else:
        run = DryRun(_load_config(target, rest))
        findings, facts = run.findings, run.check(quick)
        if leaks:
            _write_leaks(run.leaks, Path(leaks))
    return {
        "format_version": FORMAT_VERSION,
        "faults": len(findings.faults),
        "findings": list(map(asdict, sorted(findings, key=lambda finding: finding.severity))),
        **facts,
    }


def _check_stores(folders: list[Path | Url], findings: Findings, quick: bool) -> dict[str, Any]:
    # Of two stores only samples are checked, as each can be checked alone.
    opened = [read_store(folder, findings, quick or len(folders) > 1) for folder in folders]
    stores = [store for store in opened if store is not None]
    facts: dict[str, Any] = {"complete": len(stores) == len(folders)}
    facts["stores"] = [
        {"store": str(store.folder), "images": len(store), "regions": int(store.counts.sum())}
        | store.manifest.model_dump(exclude={"format_version"})
        for store in stores
    ]
    if len(stores) == 2:
        with findings.catching("cannot-compare", folders[0]):
            facts["comparison"] = compare_stores(*stores)
    return facts


def _is_store(path: Path) -> bool:
    """Tell whether a path means a store. A folder named as a preset needs a manifest to."""
    return (path / MANIFEST).exists() or (path.is_dir() and not _find_presets(str(path)))


def _load_config(source: str, overrides: Sequence[str]) -> PretrainConfig | FinetuneConfig:
    """Read a file or preset of either kind. A file that names a task is for finetuning."""
    if Path(source).is_file():
        values = parse_yaml(Path(source).read_bytes(), source)
        keys = [override.partition("=")[0].partition(".")[0] for override in overrides]
        is_finetuning = "task" in keys or (isinstance(values, dict) and "task" in values)
    elif len(presets := _find_presets(source)) == 1:
        source, is_finetuning = presets[0].stem, presets[0].parent.name == FinetuneConfig.kind
    elif presets:
        raise UniterError(
            f"Two presets have that name. Give pretrain/{source} or finetune/{source}."
        )
    else:
        names = ", ".join(sorted({path.stem for path in CONFIGS.glob("*/*.yaml")}))
        raise UniterError(f"{source} is no file, feature store or preset. The presets are {names}.")
    if is_finetuning:
        return load_config(FinetuneConfig, source, overrides)
    return load_config(PretrainConfig, source, overrides)


def _find_presets(name: str) -> list[Path]:
    paths = CONFIGS.glob("*/*.yaml")
    return [path for path in paths if name in (path.stem, f"{path.parent.name}/{path.stem}")]


def _write_leaks(leaks: list[Leak], folder: Path) -> None:
    images = defaultdict[str, set[str]](set)
    for leak in leaks:
        images[leak.train.data_set] |= leak.image_names()
    for data_set, names in images.items():
        with atomic(folder / f"{data_set.replace('/', '_')}.txt") as scratch:
            scratch.write_text("".join(f"{name}\n" for name in sorted(names)), encoding="utf-8")
