"""What a model's cache can do. Everything else asks this, and never for the kind of model."""

from dataclasses import dataclass

from foredraft.contracts.runner import RunnerLimits


@dataclass(frozen=True)
class Capabilities:
    # Any tail can be removed at any time. Without it, going back takes a checkpoint.
    can_trim: bool
    # Slots can use the same cells for a common prefix, with no copy.
    can_share: bool
    # llama.cpp runs one pass for each distinct length among a batch's entries.
    splits_uneven_batches: bool
    # The longest entry whose tail can be taken back right after its pass. None: any.
    undoable_rows: int | None
    # A slot that holds fewer tokens than this can be trimmed even without `can_trim`.
    trims_below: int

    @classmethod
    def of(cls, limits: RunnerLimits) -> "Capabilities":
        attention = limits.rollback == "truncate"
        recurrent = limits.rollback in ("snapshot", "restore")
        return cls(
            can_trim=attention,
            can_share=attention,
            splits_uneven_batches=recurrent,
            undoable_rows=limits.snapshot_rows if recurrent else None,
            trims_below=limits.window if limits.rollback == "window" else 0,
        )

    def can_undo(self, rows: int) -> bool:
        """Whether part of an entry of this many rows can be taken back without a saved state."""
        return self.undoable_rows is None or rows <= self.undoable_rows
