"""Reads tables with an image and a caption, a list of captions or a conversation in each row."""

from collections.abc import Mapping
from typing import Any

from uniter.data.tables import Column, Row, Table, open_table
from uniter.errors import UniterError
from uniter.importers.format import IMAGE, Format, Items, LeftOut, optional, read_rows

CAPTION = Column("caption", ("captions", "text", "sentence", "comment", "description", "title"))
COLUMNS = [IMAGE, CAPTION, optional("id", "caption_id")]
ASKERS = ("human", "user", "system")


def read(table: Table, mapping: Mapping[str, str]) -> Items:
    for row, names in read_rows(table, COLUMNS, mapping):
        image, texts = row.single("image"), captions_in(row)
        if not texts:
            yield LeftOut("their list holds no caption")
        for number, text in enumerate(texts):
            example = {"images": [image], "text": text, **names}
            if "id" in names and len(texts) > 1:
                example["id"] = f"{names['id']}#{number}"
            yield example


def captions_in(row: Row) -> list[str]:
    """Return the row's caption, those in its list, or the model's turns of its conversation."""
    if plain := row.plain("caption"):
        return [plain]
    if not row.is_nested("caption"):
        return [row.text("caption")]
    try:
        items = [text for item in row.items("caption") for text in _captions_in_item(item)]
        return row.checked_texts("caption", items)
    except UniterError:
        # Alt text from the web has scraps of JSON, which are all the caption there is.
        if isinstance(text := row["caption"], str) and text.startswith("{"):
            return [row.text("caption")]
        raise


def _captions_in_item(item: Any) -> list[Any]:
    """Return the captions in a list's item. A turn of whoever asks has none."""
    # LLaVA's turns have `from` and `value`; chat messages have `role` and `content`.
    speaker = item.get("from", item.get("role")) if isinstance(item, dict) else None
    if speaker is None:
        return [item]
    if str(speaker).lower() in ASKERS:
        return []
    content = item.get("value", item.get("content"))
    return content if isinstance(content, list) else [content]


FORMAT = Format(read, has_columns=True, open=open_table)
