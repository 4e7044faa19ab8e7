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
        notes: what the format changed, and how often.
        boxes: the file of the images' true boxes, if the format has them.
        left_out: by the format, for each reason.
        read: all that were written or left out.
        rows: the rows of tables that these came from. A list of captions is one row.
    """

    splits: dict[str, int]
    excluded: int
    without_features: int
    unlabelled: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    boxes: Path | None = None
    left_out: dict[str, int] = field(default_factory=dict)
    read: int = field(default=0, compare=False)
    rows: int = field(default=0, compare=False)

    def __str__(self) -> str:
        lines = []
        for split, count in sorted(self.splits.items(), key=lambda item: -item[1]):
            unlabelled = self.unlabelled.get(split)
            remark = f"  ({unlabelled:,} unlabelled)" if unlabelled else ""
            lines.append(f"  {split:<10}{count:>12,}{remark}")
        lines += [f"{note}: {count:,}" for note, count in self.notes.items()]
        if self.boxes:
            lines.append(f"Wrote the true boxes. Use `uniter extract IMAGES --boxes {self.boxes}`")
        reasons = {f"because {reason}": count for reason, count in self.left_out.items()}
        reasons["whose image is excluded"] = self.excluded
        reasons["whose image has no features"] = self.without_features
        lines += [f"Left out {count:,} examples {why}" for why, count in reasons.items() if count]
        source = f" in {self.rows:,} rows" if self.rows not in (0, self.read) else ""
        lines.append(
            f"Read {self.read:,} examples{source}: {sum(self.splits.values()):,} written, "
            f"{sum(reasons.values()):,} left out"
        )
        return "\n".join(lines)
