"""What planning knows of a dataset."""

from dataclasses import dataclass, replace

from normlab.spec.base import Shape


@dataclass(frozen=True)
class DataFacts:
    shape: Shape
    """One sample, as the exported model takes it."""
    features: Shape
    """What the first layer sees: images once they are shrunk, or a table after one-hot encoding."""
    classes: int
    """0 for regression."""
    train_rows: int
    task: str = "classification"
    class_names: tuple[str, ...] = ()
    class_counts: tuple[int, ...] = ()
    """The rows of each class, over all splits."""
    target_mean: float = 0.0
    target_std: float = 1.0
    """Of a quantity, in the train split."""
    feature_names: tuple[str, ...] = ()
    """Of a table, after one-hot encoding."""
    held_out_rows: int = 0
    """Of the validation and test splits together."""
    val_rows: int = 0
    split_by: str = "random"
    groups: int | None = None
    """How many the train and validation splits have together, where samples must stay together."""
    folds: int = 1

    def in_folds(self, count: int | None) -> "DataFacts":
        """With the sizes of an average fold, so that the runs on all folds are planned alike."""
        if count is None:
            return self
        moved = (self.train_rows + self.val_rows) // count - self.val_rows
        return replace(
            self,
            folds=count,
            train_rows=self.train_rows - moved,
            val_rows=self.val_rows + moved,
            held_out_rows=self.held_out_rows + moved,
        )
