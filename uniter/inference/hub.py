"""Uploading a model or a processor to the Hugging Face Hub."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi

from uniter.model.config import UniterConfig

# Marks the blank card that transformers' `push_to_hub` leaves.
BLANK_CARD = "This model card has been automatically generated."


def push(
    save: Callable[[Path], None],
    config: UniterConfig,
    repo_id: str,
    private: bool | None = None,
    token: bool | str | None = None,
    **commit: Any,
) -> str:
    """Upload files and a model card in one commit, and return its address.

    A card that a person wrote on the hub stays.

    Args:
        save: writes the files into a new folder.
        commit: options of `HfApi.upload_folder`, such as `commit_message` and `revision`.
    """
    from uniter.loading.card import CARD, GENERATED, write_card

    api, revision = HfApi(token=token), commit.get("revision")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    with TemporaryDirectory() as scratch:
        save(folder := Path(scratch) / "model")
        (folder / CARD).unlink(missing_ok=True)
        old_card = BLANK_CARD
        if api.file_exists(repo_id, CARD, revision=revision):
            path = api.hf_hub_download(repo_id, CARD, revision=revision, cache_dir=scratch)
            old_card = Path(path).read_text(encoding="utf-8", errors="replace")
        # A processor that was saved without its model does not know what the card should say.
        if config.architectures and (GENERATED in old_card or BLANK_CARD in old_card):
            write_card(folder, config, repo_id)
        return api.upload_folder(repo_id=repo_id, folder_path=folder, **commit).commit_url
