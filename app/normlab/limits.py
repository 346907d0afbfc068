"""The sizes past which a request is refused. Each is also a setting, NORMLAB_<NAME>."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class Limits(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    max_spec_bytes: PositiveInt = 1_000_000
    """The size of a spec, also after its YAML aliases are expanded."""
    max_layers: PositiveInt = 1_000
    """The layers of a network, nested ones included."""
    max_nesting: PositiveInt = 16
    """How deep residual blocks may nest."""
    max_runs_per_experiment: PositiveInt = 1_000
    """The runs of one experiment: sweep points times seeds."""
    max_experiment_bytes: PositiveInt = 10_000_000
    """The size of an experiment's spec, with its defaults filled in, times its runs."""
    max_experiment_layers: PositiveInt = 100_000
    """The layers of an experiment's largest network, times the sweep points and tuned values to check."""
    max_parameters: PositiveInt = 1_000_000_000
    """The parameters of a network."""
    max_run_memory_bytes: PositiveInt = 16_000_000_000
    """The [estimated memory](runs.md#memory) of one run."""
    max_upload_bytes: PositiveInt = 4_000_000_000
    """The size of an uploaded dataset or model, of data to predict for, or of a tracked run's weights."""
    max_unpacked_bytes: PositiveInt = 16_000_000_000
    """The size of an uploaded dataset once it is unpacked and decoded."""
    max_archive_entries: PositiveInt = 1_000_000
    """The files and folders in an uploaded zip."""
    max_image_pixels: PositiveInt = 64_000_000
    """The pixels of one uploaded image file."""
    max_sheet_cells: PositiveInt = 20_000_000
    """The cells of a workbook's sheet, which is read into memory whole."""
    max_events_bytes: PositiveInt = 32_000_000
    """The size of one request with a tracked run's events."""
    max_series_per_run: PositiveInt = 1_000
    """The series that a tracked run logs."""
    max_points_per_series: PositiveInt = 10_000_000
    """The points of one series of a tracked run."""
    max_statistics_per_run: PositiveInt = 1_000
    """The steps at which a tracked run records its normalization layers."""
    max_prediction_cells: PositiveInt = 200_000_000
    """The cells of one prediction's result: its rows times its columns."""
    max_direct_prediction_bytes: PositiveInt = 1_000_000
    """The size of the data for which a [published model](publishing.md#from-a-program) answers directly."""
    max_queued_predictions: PositiveInt = 1_000
    """The predictions that wait for a worker."""


def setting_name(limit: str) -> str:
    return f"NORMLAB_{limit.upper()}"
