"""What an import wrote, left out and changed."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Summary:
    """Numbers of examples, unless a note says otherwise.

    Attributes:
        splits: written to each split.
        excluded, without_features: left out by `Selection.exclude` and `Selection.only_in`.
        unlabelled: written without a label, in each split that has any.
        notes: what the format left out or changed, and how often.
        boxes: the file of the images' true boxes, if the format has them.
    """

    splits: dict[str, int]
    excluded: int
    without_features: int
    unlabelled: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    boxes: Path | None = None

    def __str__(self) -> str:
        lines = []
        for split, count in sorted(self.splits.items(), key=lambda item: -item[1]):
            unlabelled = self.unlabelled.get(split)
            remark = f"  ({unlabelled:,} unlabelled)" if unlabelled else ""
            lines.append(f"  {split:<10}{count:>12,}{remark}")
        if self.excluded:
            lines.append(f"Left out {self.excluded:,} examples whose image is excluded")
        if self.without_features:
            lines.append(f"Left out {self.without_features:,} examples whose image has no features")
        lines += [f"{note}: {count:,}" for note, count in self.notes.items()]
        if self.boxes:
            lines.append(f"Wrote the true boxes. Use `uniter extract IMAGES --boxes {self.boxes}`")
        return "\n".join(lines)
