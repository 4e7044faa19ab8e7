"""Checkpoints: plain safetensors with checksums, which appear only once they are whole."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from uniter.errors import UniterError
from uniter.files import atomic, check_format_version, read_json, sha256, write_json
from uniter.train.engine import TrainingState
from uniter.train.saver import WEIGHTS, Saver

FORMAT_VERSION = 1
STATE, MOMENTS = "state.json", "optimizer.safetensors"


def write_checkpoint(folder: Path, state: TrainingState, saver: Saver) -> None:
    """A checkpoint is a model too: `from_pretrained` reads it."""
    with atomic(folder) as scratch:
        saver.write(scratch, state.weights)
        save_file(state.moments, scratch / MOMENTS)
        fields = {"updates": state.updates, "loss_scale": state.loss_scale}
        checksums = {file.name: sha256(file) for file in sorted(scratch.iterdir())}
        write_json(
            scratch / STATE, {"format_version": FORMAT_VERSION, **fields, "sha256": checksums}
        )


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Each is named after the number of steps taken."""
    return sorted((p for p in folder.glob("*") if p.name.isdigit()), key=lambda p: int(p.name))


def drop_old_checkpoints(folder: Path, keep: int) -> None:
    for old in list_checkpoints(folder)[:-keep]:
        # Renamed first, so that a half-deleted checkpoint never has a step's name.
        old.rename(old.with_name(f".{old.name}.partial"))
    for leftover in folder.glob(".*.partial"):
        shutil.rmtree(leftover)


def read_checkpoint(folder: Path) -> TrainingState:
    def damaged(name: str) -> UniterError:
        return UniterError(
            f"{folder / name} is missing, cut off or damaged. Restore it; or move {folder} away, "
            "and the run resumes from the checkpoint before."
        )

    try:
        fields = read_json(folder / STATE)
    except (UniterError, FileNotFoundError) as error:
        raise damaged(STATE) from error
    check_format_version(folder, fields.get("format_version"), FORMAT_VERSION)
    for name, checksum in fields["sha256"].items():
        if not (folder / name).is_file() or sha256(folder / name) != checksum:
            raise damaged(name)
    weights, moments = load_file(folder / WEIGHTS), load_file(folder / MOMENTS)
    return TrainingState(weights, moments, fields["updates"], fields["loss_scale"])
