"""Choosing and fitting a variable's calibration."""

from typing import Literal

import numpy as np

from calibrant_kernels.arrays import Floats, Ints
from calibrant_kernels.cord import cord, fit_eta
from calibrant_models.calibration.certainty import fit_limits
from calibrant_models.calibration.fitters import FITTERS
from calibrant_models.calibration.intervals import fit_interval, shared_error
from calibrant_models.calibration.maps import CORD_MARGIN, AffineMap, Calibration, Map, uncalibrated
from calibrant_models.calibration.reliability import effective_rows
from calibrant_models.errors import UserError
from calibrant_models.outcomes import BINARY_CLASSES, UNKNOWN, both_sides, label_losses

FOLDS = 5
FEW = 10  # examples of a class
TOO_FEW_TO_COMPARE = 3
MANY_EXPECTED = 15  # so few examples are then no accident, but a wrong map
UNEVEN_WEIGHTS = 0.9  # effective rows, as a share of the rows
WITHOUT_INTERCEPT = ("identity", "temperature")  # these never change the top class
SUSPICIOUS_TEMPERATURE = 3.0


def fit_calibration(
    logits: Floats,
    codes: Ints,
    weights: Floats,
    method: str = "auto",
    keep_top_class: bool | Literal["auto"] = "auto",
    classes: tuple[str, ...] = (),
    *,
    enriched: bool = False,
) -> Calibration:
    """Fit on the rows that have a label and a weight, of which there must be at least one.

    `enriched` says that the model also learned from chosen rows, among which rare outcomes are common.
    """
    used = (codes != UNKNOWN) & (weights > 0)
    z, codes, w = np.ascontiguousarray(logits[used], np.float64), codes[used], weights[used].astype(np.float64)
    w = w / w.max()
    w *= effective_rows(w) / w.sum()
    binary = z.shape[1] == 1
    counts = np.bincount(codes[codes >= 0], minlength=max(z.shape[1], 2))
    candidates = _candidates(method, binary, counts, partial=bool((codes < 0).any()))
    shifted = enriched and np.sort(counts)[-2] > 0
    if method == "auto" and binary and counts.min() < TOO_FEW_TO_COMPARE and not shifted:
        expected = both_sides(uncalibrated(z))[:, counts.argmin()].sum()
        candidates = candidates if expected >= MANY_EXPECTED else ["identity"]
    if shifted or effective_rows(w) < UNEVEN_WEIGHTS * len(w):
        # Uneven sampling moves the intercept, and leaves too few effective rows for a comparison to show it.
        candidates = [name for name in candidates if name not in WITHOUT_INTERCEPT] or candidates
    folds = stratified_folds(codes)
    fits = {name: _cross_fit(name, z, codes, w, folds) for name in candidates} if len(z) >= FOLDS else {}
    losses = {name: _held_out_losses(maps, z, codes, w, folds) for name, maps in fits.items()}
    chosen = _simplest_that_will_do(losses, w) if losses else candidates[0]
    fitted = FITTERS[chosen](z, codes, w)
    p, eta = fitted.apply(z), None
    if not binary and keep_top_class:
        if losses:
            losses[f"{chosen} + CORD"] = _held_out_losses(fits[chosen], z, codes, w, folds, repair=True)
        costly = bool(losses) and clearly_worse(losses[f"{chosen} + CORD"], losses[chosen], w, 2)
        if keep_top_class != "auto" or not costly or chosen in WITHOUT_INTERCEPT:
            eta = fit_eta(z, p, w, CORD_MARGIN)
            p = cord(z, p, eta, CORD_MARGIN)
    limits = fit_limits(p, codes, w) if method == "auto" else None
    p = p if limits is None else limits.apply(p)
    names = classes or (BINARY_CLASSES if binary else tuple(map(str, range(z.shape[1]))))
    return Calibration(
        map=fitted,
        eta=eta,
        limits=limits,
        interval=fit_interval(p[:, 0], codes, w) if binary else None,
        shared_error=shared_error(p, codes, w),
        rows=len(z),
        comparison={name: float(np.average(loss, weights=w)) for name, loss in losses.items()},
        notes=_notes(fitted, dict(zip(names, counts.tolist(), strict=True))),
    )


def clearly_worse(losses: Floats, others: Floats, w: Floats, standard_errors: float) -> bool:
    """Whether the mean of the paired differences is that many standard errors above 0."""
    difference, share = losses - others, w / w.sum()
    mean = share @ difference
    return bool(mean > standard_errors * np.sqrt(((share * (difference - mean)) ** 2).sum()) + 1e-9)


def stratified_folds(codes: Ints) -> Ints:
    shuffled = np.random.default_rng(0).permutation(len(codes))
    folds = np.empty(len(codes), np.int64)
    folds[shuffled[np.argsort(codes[shuffled], kind="stable")]] = np.arange(len(codes)) % FOLDS
    return folds


def _candidates(method: str, binary: bool, counts: Ints, *, partial: bool) -> list[str]:
    allowed = [name for name in FITTERS if name != ("vector" if binary else "platt")]
    if method != "auto" and method not in allowed:
        kind = "binary" if binary else "multiclass"
        raise UserError(f"method = {method!r} is not one for {kind} scores. Use auto, {', '.join(allowed)}.")
    if method != "auto" and not (partial and method == "isotonic"):
        return [method]
    # Isotonic regression needs every row's class, and enough of each outcome.
    return allowed[:-1] if partial or np.sort(counts)[-2] < FEW else allowed


def _simplest_that_will_do(losses: dict[str, Floats], w: Floats) -> str:
    """Isotonic must win by two standard errors: among many variables one wins by luck, and then costs the most."""
    ranked = sorted(losses, key=lambda name: float(w @ losses[name]))
    if ranked[0] == "isotonic" and ranked[1:] and not clearly_worse(losses[ranked[1]], losses["isotonic"], w, 2):
        del ranked[0]
    return next(name for name in losses if not clearly_worse(losses[name], losses[ranked[0]], w, 1))


def _cross_fit(method: str, z: Floats, codes: Ints, w: Floats, folds: Ints) -> list[Map]:
    return [FITTERS[method](z[folds != fold], codes[folds != fold], w[folds != fold]) for fold in range(FOLDS)]


def _held_out_losses(
    maps: list[Map], z: Floats, codes: Ints, w: Floats, folds: Ints, *, repair: bool = False
) -> Floats:
    losses = np.empty(len(z))
    for fold, fitted in enumerate(maps):
        held, p = folds == fold, fitted.apply(z)
        if repair:
            p = cord(z, p, fit_eta(z[~held], p[~held], w[~held], CORD_MARGIN), CORD_MARGIN)
        losses[held] = label_losses(p[held], codes[held])
    return losses


def _notes(fitted: Map, counts: dict[str, int]) -> tuple[str, ...]:
    notes = []
    if few := [f"{name} ({count or 'absent'})" for name, count in counts.items() if count < FEW]:
        notes.append(
            f"Too few examples among the calibration rows of: {', '.join(few)}. "
            f"The {fitted.method} map is used, and those probabilities are rough until more are labelled."
        )
    if isinstance(fitted, AffineMap) and (temperature := 1 / fitted.slope.mean()) > SUSPICIOUS_TEMPERATURE:
        notes.append(
            f"The temperature is {temperature:.3g}: the model was far too sure of itself, "
            "which hints at overfitting, leakage or a change in the data."
        )
    return tuple(notes)
