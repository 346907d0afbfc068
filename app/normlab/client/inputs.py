"""Datasets and pretrained models."""

from pathlib import Path
from typing import Any, Unpack

from normlab.client.base import BaseClient, FilePath, Origin, segment
from normlab.client.transfers import OnProgress, open_upload
from normlab.datasets.description import Dataset
from normlab.datasets.format import SplitName
from normlab.datasets.options import checked_options, revised_options
from normlab.files import replacing
from normlab.pretrained import hub
from normlab.pretrained.child import in_timm_layout, trace_in_child
from normlab.pretrained.description import Model, ModelOptions
from normlab.pretrained.extra import require_timm
from normlab.pretrained.weights import check_format
from normlab.schema.answers import (
    Page,
)
from normlab.schema.listings import Listing


class Inputs(BaseClient):
    def add_dataset(
        self, path: FilePath, name: str, *, on_progress: OnProgress | None = None, **options: Any
    ) -> Dataset:
        """Upload a file or a folder, and return once it is ready to train on.

        `options` are the fields of `POST /datasets`, such as `label="species"` and `ignore=["id"]`.
        """
        fields = {key: value for key, value in options.items() if value is not None} | {"name": name}
        with open_upload(Path(path), on_progress) as upload:
            # No timeout: preparing a large dataset takes minutes.
            return self._connection.ask(
                Dataset, "POST", "/datasets", data=fields, files={"file": upload}, timeout=None
            )

    def revise_dataset(self, name: str, new_name: str, **options: Any) -> Dataset:
        """Read a table's stored upload again, with its earlier options and these, as a new dataset.

        A list, such as `keep=["year"]`, is added to the earlier one. The first dataset stays as it is.
        """
        fields = revised_options(self.dataset(name).options, options) | {"name": new_name, "like": name}
        return self._connection.ask(Dataset, "POST", "/datasets", data=fields, timeout=None)

    def download_split(self, name: str, split: SplitName, output: FilePath) -> Path:
        """Save `train`, `val` or `test` as a model gets it: as CSV, as text, or else as an .npz."""
        with (
            self._connection.stream("GET", f"/datasets/{segment(name)}/splits/{split}") as response,
            replacing(Path(output)) as partial,
            partial.open("xb") as file,
        ):
            file.writelines(response.iter_bytes())
        return Path(output)

    def dataset(self, name: str) -> Dataset:
        """A dataset's shape, classes, splits and columns."""
        return self._get(Dataset, f"/datasets/{segment(name)}")

    def datasets(self, **origin: Unpack[Origin]) -> Listing[Dataset]:
        """The built-in one and all that were uploaded."""
        return self._list(Page[Dataset], "/datasets", None, **origin)

    def delete_dataset(self, name: str) -> None:
        """Move a dataset that no run uses to the trash."""
        self._connection.send("DELETE", f"/datasets/{segment(name)}")

    def fetch_model(
        self, repository: str, name: str | None = None, *, on_progress: OnProgress | None = None
    ) -> Model:
        """Download a model such as "timm/resnet18.a1_in1k" from the Hugging Face Hub, and upload it."""
        path, options = hub.download(repository)
        name = name or hub.default_name(repository)
        return self.add_model(path, name, **options.model_dump(), on_progress=on_progress)

    def add_model(
        self,
        path: FilePath,
        name: str,
        architecture: str,
        *,
        on_progress: OnProgress | None = None,
        **options: Any,
    ) -> Model:
        """Upload a safetensors file with the weights of one of timm's architectures.

        `options` are `image_size`, `mean` and `std`, where its input is not as timm has it.
        """
        require_timm("on this machine")
        check_format(Path(path))
        trace = trace_in_child(checked_options({"architecture": architecture, **options}, ModelOptions))
        fields = {"name": name, "architecture": architecture, "trace": trace.model_dump_json()}
        with in_timm_layout(Path(path), trace) as weights, open_upload(weights, on_progress) as upload:
            return self._connection.ask(
                Model, "POST", "/models", data=fields, files={"file": upload}, timeout=None
            )

    def model(self, name: str) -> Model:
        """A pretrained model's architecture, input and hash."""
        return self._get(Model, f"/models/{segment(name)}")

    def models(self, **origin: Unpack[Origin]) -> Listing[Model]:
        """The pretrained models."""
        return self._list(Page[Model], "/models", None, **origin)

    def delete_model(self, name: str) -> None:
        """Move a model that no run uses to the trash."""
        self._connection.send("DELETE", f"/models/{segment(name)}")
