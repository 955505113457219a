"""The task of forecasting the series of a long table.

Time is cut into a training, a validation and a test part. Validation picks the step, and
calibrates. Those weights then train further, twice: on all that precedes the test, for the
backtest; and on everything, for `predict`.

Axes: N origins, H steps ahead, F columns that change with time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from haiku_models import findings
from haiku_models.data.series import dataset
from haiku_models.data.series.panel import Panel
from haiku_models.data.series.spec import SeriesSpec
from haiku_models.data.tables.targets import NumberTargets
from haiku_models.errors import UsageError, check_choice, counted, listing, require
from haiku_models.hardware import hosts
from haiku_models.nets import registry
from haiku_models.runs.metrics import mean_metrics
from haiku_models.runs.predictions import Predictions
from haiku_models.tasks.heads import losses, regression
from haiku_models.tasks.heads.regression import LEVEL, SHAPE, Gaussians, Regression
from haiku_models.tasks.series import forecasts, ports, showing
from haiku_models.tasks.series.backtest import Method, Origins
from haiku_models.tasks.series.forecasts import Predicted, SeedForecasts
from haiku_models.tasks.series.sampling import WindowSampler
from haiku_models.tasks.series.windows import Windows
from haiku_models.training.batches import TrainingSet
from haiku_models.training.selection import Checkpoint, Checkpoints
from haiku_models.training.servable import Servable, Serving
from haiku_models.training.state import PyTree, Weights
from haiku_models.training.task import Exportable, Refit, Runner, Task

logger = findings.logger(__name__)

BASELINE = "seasonal_naive"
_FORECASTS_TO_CHOOSE_BY = 2048
_VALUES_TO_SCORE = 200_000
_LEAST_ROWS_PER_DEVICE = 1024


class Forecasting(Task):
    """A batch has "inputs" as nets/series.py describes them, and scaled "targets" [B, H]."""

    REQUIRED_HOOKS = ()
    RESUMES_AS_FITTED = True
    kind = "series"

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.spec = SeriesSpec(**self.config.data)
        self._backtest: tuple[Origins, dict[str, np.ndarray]] | None = None

    def check_config(self) -> None:
        registry.check_fits(self.config.model.name, "series", "regression")
        check_choice("regression_loss", self.config.regression_loss, losses.WITH_SCALE)
        share = self.config.synthetic_share
        require(share is None or 0 <= share <= 1, "synthetic_share", "0 to 1, or None", share)
        self.precision.require_full("a series' small changes")
        if self.spec.path is None:
            raise UsageError(
                "This recipe needs series: give --config.data.path=FILE --config.data.horizon=N."
            )

    # What is fitted.

    @functools.cached_property
    def loaded(self) -> dataset.Loaded:
        """The training table."""
        return dataset.load(self.spec, self.stored and self.stored["layout"])

    @functools.cached_property
    def windows(self) -> Windows:
        """The encoder, fitted."""
        self.require_stored()
        if self.stored:
            return Windows.from_json(self.stored)
        layout, panel, split, _ = self.loaded
        windows = Windows.fit(layout, panel.before(split.validation), self.spec)
        season = f"a season of {windows.season:,}" if windows.season > 1 else "no season"
        logger.info("A forecast sees the latest %s steps, with %s.", f"{windows.length:,}", season)
        return windows

    @functools.cached_property
    def head(self) -> Regression:
        """Each step ahead is a target."""
        steps = [str(step + 1) for step in range(self.windows.layout.horizon)]
        target = NumberTargets(steps, "none", (0.0, 1.0), allows_gaps=True)
        return Regression(target, losses.RegressionLoss(self.config.regression_loss))

    def preprocessing(self) -> Any:
        return {"kind": self.kind, **self.windows.to_json(), "end": self.loaded.split.end}

    def fingerprints(self) -> dict[str, str]:
        return {"data.path": self.loaded.fingerprint}

    def history(self) -> Mapping[str, np.ndarray]:
        return self.loaded.panel.latest(self.windows.length).to_arrays()

    # The model and its training data.

    def build_model(self) -> Any:
        info = self.head.data_info() | {"season": self.windows.season}
        return registry.build(data_info=info, **self.config.model)

    def check_model(self, weight_shapes: Callable[[], Weights]) -> None:
        weight_shapes()  # A model that cannot be built is refused.

    def example_inputs(self) -> PyTree:
        window = self.windows.example(self.precision.dtype)
        return self.windows.prepare(window | {"level": window["history"][:, :1]})

    def least_rows_per_device(self) -> int:
        return _LEAST_ROWS_PER_DEVICE

    def load_training_set(self) -> TrainingSet:
        logger.info("%s: %s", self.spec.path, self.split())
        return self._training_set_before(self.loaded.split.validation)

    def training_set_for_test(self) -> TrainingSet:
        return self._training_set_before(self.loaded.split.test)

    def training_set_after_test(self) -> TrainingSet | None:
        split = self.loaded.split
        return self._training_set_before(split.end) if split.end > split.test else None

    # Judging weights.

    def validate(self, weights: Weights) -> Mapping[str, float]:
        metrics = self._validated(self._method(weights))
        predicts_means = self.config.regression_loss == "nll"
        return metrics | {"loss": metrics["rmsse" if predicts_means else "mase"]}

    def calibration(self, weights: Weights, refits: Sequence[Refit] = ()) -> Mapping[str, Any]:
        """Fits to the validation part; and to the test part, given the weights that were tested."""
        methods = [self._method(each) for each in (weights, *(refit.weights for refit in refits))]
        return self._calibration(methods)

    def test(self, best: Checkpoint) -> Mapping[str, float]:
        if self.is_finished:
            raise UsageError(
                "evaluate: this model has since learnt from its backtest, whose scores are in "
                "result.json. Give an INPUT that goes on after the training table."
            )
        origins = self._parts.get("test")
        return forecasts.metrics(self._seeds(origins, [best]), origins.truth) if origins else {}

    def test_on(self, best_checkpoints: Checkpoints, path: str) -> Sequence[Mapping[str, float]]:
        panel = self.windows.layout.read(path, self.spec.table.options_for_new_rows)
        end = (panel.first_ticks + panel.lengths).max()
        span = range(self.stored["end"], end)
        origins = self._rolling(panel, span, f"{path}, after the end of the training table,")
        seeds = self._seeds(origins, best_checkpoints)
        return [forecasts.metrics([seed], origins.truth) for seed in seeds]

    def baselines(self) -> Mapping[str, Mapping[str, float]]:
        naive = self._validation_origins.seasonal_naive
        found = mean_metrics("validation", [self._validated(naive)])
        if origins := self._parts.get("test"):
            calibrated = origins.forecast(naive), self._calibration([naive])
            found |= mean_metrics("test", [forecasts.metrics([calibrated], origins.truth)])
        return {BASELINE: found}

    def split(self) -> str:
        layout, panel, _, _ = self.loaded
        sentences = []
        for name, origins in self._parts.items():
            ticks = panel.ticks[origins.slots]
            count = len(np.unique(panel.series[origins.slots]))
            of_all = f"{count:,} of {len(panel):,}" if count < len(panel) else f"{count:,}"
            sentences.append(
                f"The {name} part has {counted(len(np.unique(ticks)), 'origin')} from "
                f"{layout.quote_time(panel, origins.slots[ticks.argmin()])}, for {of_all} series."
            )
        if layout.covariates.features:
            names = self._names(self._is_shown)
            sentences.append(f"Columns taken as known ahead: {listing(names) or 'none'}.")
        return " ".join(sentences)

    def test_predictions(self, best_checkpoints: Checkpoints) -> Predictions | None:
        origins = self._parts.get("test")
        if origins is None:
            return None
        found = forecasts.pooled(self._seeds(origins, best_checkpoints))
        self._backtest = origins, found
        steps = origins.ahead - origins.slots[:, None] + 1
        truth = origins.truth.values
        arrays = {"steps_ahead": steps, **found, "target": truth}
        return showing.columns(origins, arrays, ~np.isnan(truth))

    def diagnosis(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        if self._backtest is None:
            return {}
        origins, found = self._backtest
        naive = origins.forecast(origins.seasonal_naive).quantities({})
        by_step = forecasts.by_step(found, origins.truth)
        by_step[f"{BASELINE}_mase"] = forecasts.by_step(naive, origins.truth)["mase"]
        return {"errors_by_step": by_step}

    def illustrations(self, best_checkpoints: Checkpoints) -> Mapping[str, Any]:
        shown = {"backtests": showing.examples(*self._backtest)} if self._backtest else {}
        if hosts.count() == 1:  # Only one host calls this, and all would have to run the model.
            origins = self._at_ends(self.loaded.panel)
            found = forecasts.pooled(self._seeds(origins, best_checkpoints))
            shown["forecasts"] = showing.examples(origins, found)
        return shown

    # Using weights.

    def predict(self, best_checkpoints: Checkpoints, path: str, keep: Sequence[str]) -> Predictions:
        return self.forecast(best_checkpoints, path, None)

    def forecast(
        self,
        best_checkpoints: Checkpoints,
        history: str | Mapping[str, np.ndarray],
        future: str | None,
    ) -> Predictions:
        """Predicts the steps after a table, or after `history()`. `future` is a table of those."""
        layout = self.windows.layout
        options = self.spec.table.options_for_new_rows
        if isinstance(history, str):
            panel = layout.read(history, options)
        else:
            panel = Panel.from_arrays(history)
        if future is not None:
            names = self._names(self._may_show)
            panel = layout.with_future(panel, future, options, names)
        origins = self._at_ends(panel)
        is_absent = self._is_shown & np.isnan(panel.covariates[origins.ahead]).all(axis=(0, 1))
        if is_absent.any():
            absent = self._names(is_absent)
            raise UsageError(
                f"predict: data.known_ahead has {listing(absent)}, but no step ahead has a value "
                "there. Give those rows with --future=FILE, or in Python as future."
            )
        return showing.columns(origins, forecasts.pooled(self._seeds(origins, best_checkpoints)))

    def at_level(self, best_checkpoints: Checkpoints, level: float) -> Checkpoints:
        return regression.at_level(best_checkpoints, level)

    def exportable(self, best_checkpoints: Checkpoints) -> Exportable:
        windows = self.windows

        def function(window: PyTree) -> dict[str, jax.Array]:
            frame = windows.frame(window["history"])
            scaled = windows.scaled(window, frame)
            seeds = []
            for best in best_checkpoints:
                predicted = Predicted.of(self._on_device(best.weights, scaled), window, frame)
                seeds.append((predicted, best.calibration or {}))
            return forecasts.pooled(seeds)

        about = {"window": windows.about(), LEVEL: regression.level_of(best_checkpoints)}
        return Exportable(function, (windows.example(self.precision.dtype),), about)

    def servable(self, best_checkpoints: Checkpoints, serving: Serving) -> Servable:
        origins = ports.trial(self.windows, Panel.from_arrays(serving.history()), self._may_show)
        inputs = ports.inputs(origins, self.spec.table.options_for_new_rows)
        exportable = self.exportable(best_checkpoints)
        return Servable(
            lambda given: exportable.function(inputs.joined(given)),
            inputs.ports,
            forecasts.pooled(self._seeds(origins, best_checkpoints)),
            "from the ends of the series",
            about={LEVEL: exportable.about[LEVEL]},
        )

    def _on_device(self, weights: Weights, window: PyTree) -> Gaussians:
        return self.head.distribution(self.runner.outputs(weights, self.windows.prepare(window)))

    def _method(self, weights: Weights) -> Method:
        def method(window: PyTree) -> Gaussians:
            window = jax.tree.map(lambda array: array.astype(self.precision.dtype), window)
            return self.runner.mapper.map(self._on_device, weights, window)

        return method

    def _validated(self, method: Method) -> dict[str, float]:
        prediction = self._validation_origins.forecast(method).quantities({})["prediction"]
        return forecasts.point_metrics(prediction, self._validation_origins.truth)

    def _seeds(self, origins: Origins, best_checkpoints: Checkpoints) -> list[SeedForecasts]:
        return [
            (origins.forecast(self._method(best.weights)), best.calibration or {})
            for best in best_checkpoints
        ]

    def _calibration(self, methods: Sequence[Method]) -> dict[str, Any]:
        """Each method is scored on one part, in the order of time."""

        def fitted(is_shown: np.ndarray) -> dict[str, Any]:
            pairs = zip(self._parts.values(), methods, strict=False)
            held_out = [
                (dataclasses.replace(part, is_shown=is_shown).forecast(method), part.truth)
                for part, method in pairs
            ]
            return forecasts.fit_shape(held_out)

        may_show = self._may_show
        informed = {forecasts.INFORMED_SHAPE: fitted(may_show)} if may_show.any() else {}
        return {SHAPE: fitted(np.zeros_like(may_show))} | informed

    def _names(self, is_chosen: np.ndarray) -> list[str]:
        """The names of the covariates that a mask [F] picks."""
        return [*itertools.compress(self.windows.layout.covariates.layouts[0], is_chosen)]

    def _training_set_before(self, tick: int) -> TrainingSet:
        sampler = WindowSampler(
            self.windows,
            None if self.spec.known_ahead is None else self._is_shown,
            self.config.synthetic_share,
            self.config.batch_size,
            self.precision.dtype,
        )
        return TrainingSet(sampler=sampler.before(self.loaded.panel, tick))

    @functools.cached_property
    def _is_shown(self) -> np.ndarray:
        """[F], the covariates that a backtest knows ahead."""
        layout = self.windows.layout
        return np.isin(layout.covariates.layouts[0], dataset.known_ahead(layout, self.spec) or [])

    @property
    def _may_show(self) -> np.ndarray:
        """[F], the covariates that `forecast` uses, where they are known ahead."""
        return self._is_shown | (self.spec.known_ahead is None)

    @functools.cached_property
    def _parts(self) -> dict[str, Origins]:
        _, panel, split, _ = self.loaded
        spans = {"validation": range(*split[:2]), "test": range(*split[1:])}
        return {
            name: self._rolling(panel, span, f"{self.spec.path}: the {name} part")
            for name, span in spans.items()
            if span
        }

    @functools.cached_property
    def _validation_origins(self) -> Origins:
        _, panel, split, _ = self.loaded
        span = range(split.validation, split.test)
        return Origins.rolling(self.windows, panel, span, self._is_shown, _FORECASTS_TO_CHOOSE_BY)

    def _rolling(self, panel: Panel, span: range, what: str) -> Origins:
        most = _VALUES_TO_SCORE // panel.horizon
        origins = Origins.rolling(self.windows, panel, span, self._is_shown, most)
        if not len(origins.slots):
            raise UsageError(
                f"{what} has no value that follows another of its series within "
                f"{self.windows.length:,} steps, so no forecast can be scored. Give longer series."
            )
        return origins

    def _at_ends(self, panel: Panel) -> Origins:
        return Origins(self.windows, panel, panel.starts + panel.lengths, self._may_show)
