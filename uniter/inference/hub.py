"""Uploading a model's files and its card to the Hugging Face Hub, in one commit."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi

from uniter.loading.card import CARD, GENERATED, write_card
from uniter.model.config import UniterConfig

# The blank card that transformers' own `push_to_hub` leaves.
BLANK = "This model card has been automatically generated."


def push(
    save: Callable[[Path], None],
    config: UniterConfig,
    repo_id: str,
    private: bool | None = None,
    token: bool | str | None = None,
    **commit: Any,
) -> str:
    """Returns the commit's address. A card that a person wrote on the hub stays.

    Args:
        save: writes the files into a new folder.
        commit: options of `HfApi.upload_folder`, such as `commit_message` and `revision`.
    """
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    with TemporaryDirectory() as scratch:
        save(folder := Path(scratch) / "model")
        (folder / CARD).unlink(missing_ok=True)
        old = _card_on_hub(api, repo_id, commit.get("revision"), scratch)
        # A processor that was saved without its model does not know what the card should say.
        if config.architectures and (old is None or GENERATED in old or BLANK in old):
            write_card(folder, config, repo_id)
        return api.upload_folder(repo_id=repo_id, folder_path=folder, **commit).commit_url


def _card_on_hub(api: HfApi, repo_id: str, revision: str | None, cache: str) -> str | None:
    if not api.file_exists(repo_id, CARD, revision=revision):
        return None
    path = api.hf_hub_download(repo_id, CARD, revision=revision, cache_dir=cache)
    return Path(path).read_text(encoding="utf-8", errors="replace")
