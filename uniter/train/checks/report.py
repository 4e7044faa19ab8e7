"""What `uniter check` does with its arguments, and the report that it gives."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from uniter.config import CONFIGS, Url, locate
from uniter.data.store.format import MANIFEST
from uniter.errors import UniterError
from uniter.files import atomic
from uniter.train.checks.agreement import compare_stores
from uniter.train.checks.findings import Findings
from uniter.train.checks.leaks import Leak
from uniter.train.checks.run import RunCheck
from uniter.train.checks.store import read_store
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
    if isinstance(place, Url) or (place.is_dir() and not _preset_kinds(target)):
        if len(rest) > 1 or leaks:
            raise UniterError("Give one store or two. Overrides and --leaks go with a config.")
        return _check_stores([place, *map(locate, rest)], quick)
    run = RunCheck(_load(target, rest), quick)
    run.run()
    if leaks:
        _write_leaks(run.leaks, Path(leaks))
    rows = list(map(asdict, run.accounts))
    return _report(run.findings) | {"complete": run.is_whole, "run": run.plan, "rows": rows}


def _check_stores(folders: list[Path | Url], quick: bool) -> dict[str, Any]:
    """Comparing two reads only a sample of the rest, as each can be checked alone."""
    findings, facts = Findings(), dict[str, Any]()
    opened = [read_store(folder, findings, quick or len(folders) > 1) for folder in folders]
    stores = [store for store in opened if store is not None]
    facts["stores"] = [
        {"store": str(store.folder), "images": len(store), "regions": int(store.counts.sum())}
        | store.manifest.model_dump(exclude={"format_version"})
        for store in stores
    ]
    if len(stores) == 2:
        with findings.catching("cannot-compare", folders[0]):
            facts["comparison"] = compare_stores(*stores)
    return _report(findings) | {"complete": len(stores) == len(folders)} | facts


def _report(findings: Findings) -> dict[str, Any]:
    listed = sorted(findings, key=lambda finding: finding.severity)
    return {
        "format_version": FORMAT_VERSION,
        "faults": len(findings.faults),
        "findings": list(map(asdict, listed)),
    }


def _load(source: str, overrides: Sequence[str]) -> PretrainConfig | FinetuneConfig:
    """A config that names a task is for finetuning."""
    if Path(source).is_file():
        values = parse_yaml(Path(source).read_bytes(), source)
        keys = [*values] if isinstance(values, dict) else []
        keys += [each.partition("=")[0].partition(".")[0] for each in overrides]
        kind = "finetune" if "task" in keys else "pretrain"
    else:
        kind, _, name = source.rpartition("/")
        kinds = [each for each in _preset_kinds(name) if kind in ("", each)]
        if len(kinds) > 1:
            raise UniterError(
                f"Two presets have that name. Give pretrain/{name} or finetune/{name}."
            )
        if not kinds:
            presets = sorted({path.stem for path in CONFIGS.glob("*/*.yaml")})
            raise UniterError(
                f"{source} is no file, feature store or preset. "
                f"The presets are {', '.join(presets)}."
            )
        [kind], source = kinds, name
    if kind == "pretrain":
        return load_config(PretrainConfig, source, overrides)
    return load_config(FinetuneConfig, source, overrides)


def _preset_kinds(name: str) -> list[str]:
    """Empty if a feature store has this name too."""
    if Path(name, MANIFEST).exists():
        return []
    return [path.parent.name for path in CONFIGS.glob("*/*.yaml") if path.stem == name]


def _write_leaks(leaks: list[Leak], folder: Path) -> None:
    names: dict[str, set[str]] = {}
    for leak in leaks:
        names.setdefault(leak.train.data_set, set()).update(leak.image_names)
    for data_set, own in names.items():
        with atomic(folder / f"{data_set.replace('/', '_')}.txt") as scratch:
            scratch.write_text("".join(f"{name}\n" for name in sorted(own)), encoding="utf-8")
