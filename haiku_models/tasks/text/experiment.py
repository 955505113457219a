"""An experiment with a vocabulary: its own, its run's, or that of the run which it starts from."""

import abc
import functools
import hashlib
from typing import Any, ClassVar

from haiku_models.data.text.spec import TextSpec
from haiku_models.data.text.vocabulary import Vocabulary
from haiku_models.errors import UsageError, listing
from haiku_models.nets import registry
from haiku_models.runs import files
from haiku_models.training import transfer
from haiku_models.training.gradient import GradientExperiment
from haiku_models.training.state import Weights

TOKENS = "Token 2 is unknown, and 3 + K is piece K of the vocabulary in preprocessing.json."


class TextExperiment(GradientExperiment):
    """An experiment on the text that `config.data` names."""

    SPEC: ClassVar[type[TextSpec]]
    KIND: ClassVar[str]
    """What the data is. `init_from` takes a run of the same kind."""
    MODELS: ClassVar[tuple[str, str]]
    """The registry's family and task."""
    EXAMPLE: ClassVar[str]
    """The flags to give, for a user who has given none."""
    VALIDATIONS_A_RUN = 10
    TAKES_TEXTS = True

    @abc.abstractmethod
    def fit(self) -> dict[str, Any]:
        """Returns, as JSON, the "vocabulary" and whatever else is fitted to the training part."""

    @abc.abstractmethod
    def text_fingerprints(self) -> dict[str, str]:
        """Returns the hashes of the parts."""

    def is_fresh(self, module: str) -> bool:
        """Whether a module starts from random weights, even with `init_from`."""
        return False

    def check_config(self) -> None:
        super().check_config()
        registry.check_fits(self.config.model.name, *self.MODELS)
        if self.spec.path is None:
            raise UsageError(f"This recipe needs {self.KIND}: give {self.EXAMPLE}.")

    def check_model(self) -> None:
        """Refuses a model that cannot be built, or that `init_from`'s weights do not fit."""
        wanted = transfer.without(self.weight_shapes(), self.is_fresh)
        if self._earlier and (given := self.initial_weights()):
            advice = transfer.that_run_has(self._earlier.preprocessing["model"])
            transfer.require_fit("init_from", given, wanted, advice)

    @functools.cached_property
    def spec(self) -> Any:
        """The config's `data` section, as a `SPEC`."""
        return self.SPEC(**self.config.data)

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """What the run saves as preprocessing.json."""
        if self.stored_preprocessing is not None:
            return self.stored_preprocessing
        return {"kind": self.KIND, "model": files.plain(self.config.model)} | self.fit()

    @property
    def inherited(self) -> dict[str, Any]:
        """`fitted` of the run that this one starts from, if there is one."""
        return self._earlier.preprocessing if self._earlier else {}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        """What the tokens mean."""
        self.require_stored_preprocessing()
        return Vocabulary.from_json(self.fitted["vocabulary"])

    def vocabulary_for(self, texts: Any) -> dict[str, Any]:
        """Returns, as JSON, the inherited vocabulary or else one for these training texts."""
        if self.inherited:
            return self.inherited["vocabulary"]
        limits = self.spec.min_count, self.spec.max_vocabulary
        return Vocabulary.empty(self.spec).fit_texts(texts, *limits).to_json()

    def initial_weights(self) -> Weights | None:
        return self._earlier and transfer.without(self._earlier.weights, self.is_fresh)

    def data_fingerprint(self) -> dict[str, str]:
        found = dict(self.text_fingerprints())
        if definition := self.fitted["vocabulary"]["definition"]:
            found["data.tokenizer"] = hashlib.sha256(definition.encode()).hexdigest()
        return found | ({"init_from": self._earlier.digest} if self._earlier else {})

    def preprocessing(self) -> Any:
        return self.fitted

    @functools.cached_property
    def _earlier(self) -> transfer.Earlier | None:
        run = self.config.init_from
        return transfer.earlier_run(run, self.KIND) if run else None


def unknown_note(pieces: list[str]) -> str:
    """Says which of an input's pieces the model cannot tell apart."""
    return f"not in the vocabulary: {listing([repr(p[:30]) for p in pieces], 5)}" if pieces else ""
