"""What the train stage leaves, and how the stages after it open that and the data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dplib.errors import InputError
from dplib.files import read_json
from dplib.params.datasets import SeriesDataset
from dplib.params.experiments import Experiment
from dplib.params.loading import Params
from dplib.workspace.paths import out

if TYPE_CHECKING:
    from dplib.series.panel import Panel
    from dplib.series.workload import SeriesModel, SeriesWorkload

FORMAT_VERSION = 1
RUN, WEIGHTS, HISTORY = "run.json", "model.safetensors", "history.safetensors"


def read_run(name: str) -> dict[str, Any]:
    """The facts of a finished training: its id, mechanism, settings and provenance."""
    run = read_json(out("train", name) / RUN)
    if run["format_version"] > FORMAT_VERSION:
        raise InputError(f"{name} was trained by a newer dplib; upgrade dplib")
    return run


@dataclass(frozen=True)
class Subject:
    """One experiment of params.yaml. Imports wait for use, since most stages need few of them."""

    params: Params
    name: str

    @property
    def experiment(self) -> Experiment:
        return self.params.experiments[self.name]

    @property
    def dataset(self) -> SeriesDataset:
        return self.params.datasets[self.experiment.dataset]

    def panel(self, side: str) -> "Panel":
        """The `train` or `test` side of the validated data."""
        import polars as pl

        from dplib.series.panel import Panel

        table = pl.read_parquet(out("validate", self.experiment.dataset) / f"{side}.parquet")
        return Panel.from_table(table, self.dataset.frequency)

    def data_digest(self) -> str:
        """The digest of the validated training data."""
        return read_json(out("fingerprint", self.name) / "train.json")

    def config(self) -> dict[str, Any]:
        """The model as it was trained, with the column names that the same data has now."""
        run = read_run(self.name)
        if run["data_digest"] != self.data_digest() or not (
            run["population"] or self.dataset.public
        ):
            raise InputError(
                f"{self.name} was trained on other data, or another unit, than params.yaml now "
                f"names; go back to those settings, or train again: dvc repro train@{self.name}"
            )
        return run["config"] | {"data": self.dataset.format.model_dump(mode="json")}

    def weights(self) -> bytes:
        """The trained weights."""
        return (out("train", self.name) / WEIGHTS).read_bytes()

    def trained(self) -> tuple["SeriesWorkload", "SeriesModel"]:
        """The workload and its trained model."""
        from dplib.series.workload import SeriesWorkload
        from dplib.training.weights import load_weights

        workload = SeriesWorkload.from_config(self.config())
        model = workload.build()
        load_weights(model.module, self.weights())
        return workload, model
