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
    target_min: float = 0.0
    """Of a quantity, in the train split."""
    feature_names: tuple[str, ...] = ()
    """Of a table, after one-hot encoding."""
    number_features: tuple[int, ...] = ()
    """Which of a table's features are its columns of numbers."""
    held_out_rows: int = 0
    """Of the validation and test splits together."""
    val_rows: int = 0
    split_by: str = "random"
    groups: int | None = None
    """How many the train and validation splits have together, where samples must stay together."""
    folds: int = 1
    kind: str = ""
    """`table`, `image`, `text`, `signal` or `series`. By default, the first two follow from the shape."""
    horizon: int = 0
    season: int | None = None
    """Of a series, in steps: how far ahead it is forecast, and after how many it repeats."""
    has_padding: bool = False
    """Whether some signals are shorter than others."""

    def __post_init__(self) -> None:
        if not self.kind:
            object.__setattr__(self, "kind", "table" if len(self.features) == 1 else "image")

    @property
    def described(self) -> str:
        """To follow "the data is"."""
        return {"table": "a table", "image": "images", "signal": "signals", "series": "a series"}.get(
            self.kind, self.kind
        )

    @property
    def usual_preset(self) -> str:
        return {"image": "convnet", "text": "transformer", "signal": "fcn"}.get(self.kind, "mlp")

    @property
    def is_sequence(self) -> bool:
        return self.kind in ("text", "signal", "series")

    def in_windows(self, context: int | None) -> "DataFacts":
        """A text counts characters, and a run on it counts windows of `context` of them."""
        if self.kind != "text" or context is None:
            return self
        train, val, test = (
            max(characters - 1, 0) // context
            for characters in (self.train_rows, self.val_rows, self.held_out_rows - self.val_rows)
        )
        return replace(self, shape=(context,), train_rows=train, val_rows=val, held_out_rows=val + test)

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
