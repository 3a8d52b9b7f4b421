"""The calibration core as a scikit-learn estimator."""

import json
import warnings
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from calibrant_kernels.arrays import Floats
from calibrant_models.calibration.checks import check_labels, check_probabilities, check_scores, check_weights
from calibrant_models.calibration.maps import Calibration
from calibrant_models.calibration.selection import fit_calibration
from calibrant_models.errors import UserError
from calibrant_models.files import write_atomically
from calibrant_models.outcomes import both_sides
from calibrant_models.stored import check_format

FORMAT = 2
SMALLEST = 1e-12  # stands in for a probability of exactly 0


class Calibrator(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Turns any model's scores into calibrated probabilities. Scores are (n,) if binary, else (n, K).

    method: auto, identity, temperature, platt (binary), vector (multiclass) or isotonic.
    scores: "logits" or "probabilities". The kind is declared, never guessed.
    keep_top_class: whether CORD restores the model's top class; "auto" does unless that clearly costs.

    >>> c = Calibrator("temperature").fit([[8, 0]] * 4, [0, 0, 0, 1])
    >>> c.predict_proba([[8, 0]]).round(2).tolist()
    [[0.75, 0.25]]
    """

    def __init__(
        self,
        method: str = "auto",
        scores: Literal["logits", "probabilities"] = "logits",
        keep_top_class: bool | Literal["auto"] = "auto",
    ) -> None:
        self.method = method
        self.scores = scores
        self.keep_top_class = keep_top_class

    def fit(self, z: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """`y` holds class numbers from 0, or every class's name, which are then taken in sorted order."""
        if self.keep_top_class not in (True, False, "auto"):
            raise UserError(f"keep_top_class = {self.keep_top_class!r} must be True, False or 'auto'.")
        logits, labels = self._logits(z), np.asarray(y)
        classes = np.arange(max(logits.shape[1], 2))
        if labels.size and isinstance(labels.flat[0], str):
            names, labels = np.unique(labels.astype(str), return_inverse=True)
            if len(names) != len(classes):
                raise UserError(f"y names {names.tolist()}, and z has {len(classes)} classes. Give class numbers.")
            classes = names
        codes, weights = check_labels(labels, logits), check_weights(sample_weight, logits)
        self._adopt(fit_calibration(logits, codes, weights, self.method, self.keep_top_class), classes)
        for note in self.calibration_.notes:
            warnings.warn(note, stacklevel=2)
        return self

    def predict_proba(self, z: ArrayLike) -> Floats:
        """Float64, in the shape of z. A column, (n, 1), is scikit-learn's form: it gets (n, 2), for no and yes."""
        p = self._probabilities(z)
        return p[:, 0] if np.ndim(z) == 1 else both_sides(p)

    def predict(self, z: ArrayLike) -> NDArray[np.generic]:
        answers = both_sides(self._probabilities(z)).argmax(axis=1)
        return np.asarray(self.classes_[answers])

    def predict_interval(self, z: ArrayLike) -> tuple[Floats, Floats]:
        """For binary scores: 90% bounds on the true rate among rows scored like these."""
        p = self._probabilities(z)
        if self.calibration_.interval is None:
            raise UserError(f"Intervals are for binary scores, and z has shape {np.shape(z)}.")
        return self.calibration_.interval.around(p.reshape(np.shape(z)))

    def save(self, path: str | Path) -> None:
        """Write one JSON file."""
        check_is_fitted(self)
        content = {
            "format": FORMAT,
            "parameters": self.get_params(),
            "classes": self.classes_.tolist(),
            "calibration": self.calibration_.model_dump(),
        }
        write_atomically(Path(path), json.dumps(content).encode())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        content = json.loads(Path(path).read_bytes())
        check_format(path, content.get("format"), FORMAT)
        calibrator = cls(**content["parameters"])
        calibrator._adopt(Calibration.model_validate(content["calibration"]), np.array(content["classes"]))
        return calibrator

    def _adopt(self, calibration: Calibration, classes: NDArray[np.generic]) -> None:
        self.calibration_ = calibration
        self.classes_ = classes
        self.method_ = calibration.map.method
        self.n_features_in_ = len(calibration.shared_error)

    def _probabilities(self, z: ArrayLike) -> Floats:
        check_is_fitted(self)
        logits = self._logits(z)
        if logits.shape[1] != self.n_features_in_:
            raise UserError(f"z has shape {np.shape(z)}, and the fit had {self.n_features_in_} scores a row.")
        return self.calibration_.apply(logits)

    def _logits(self, z: ArrayLike) -> Floats:
        if self.scores == "logits":
            return check_scores(z, "z")
        if self.scores != "probabilities":
            raise UserError(f"scores = {self.scores!r} must be 'logits' or 'probabilities'.")
        p = np.clip(check_probabilities(z, "z"), SMALLEST, 1 - SMALLEST)
        return np.asarray(logit(p) if p.shape[1] == 1 else np.log(p))
