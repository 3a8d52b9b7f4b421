"""Sequential tests: values go in, and a verdict comes out. They know nothing of storage or of wording."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from calibrant_kernels.arrays import Floats
from calibrant_kernels.detectors import RIVAL_SLOPES, first_alarm, log_evidence
from calibrant_models.calibration.reliability import wilson

BANDS = ((0, 1), (0, 0.1), (0, 0.5), (0.5, 0.9), (0.5, 1), (0.9, 1))
SURE_Z = 2.58  # high, as a change is reckoned from where the labels were least lucky
CLEARING_EVIDENCE = 1.0  # the log e over a window that no rival may pass, if it is to count as healthy


@dataclass(frozen=True)
class Forecasts:
    """A row for each label. Column 0 is the forecast that ECE judges; any others are those of each class."""

    p: Floats
    hit: Floats  # 1 where it came true, 0 where not, and NaN where the label does not say
    weights: Floats
    stakes: Floats  # from 0 to 1: how much each row counts in the test

    def __len__(self) -> int:
        return len(self.p)

    def __getitem__(self, rows: slice) -> "Forecasts":
        return Forecasts(self.p[rows], self.hit[rows], self.weights[rows], self.stakes[rows])


@dataclass(frozen=True)
class Change:
    labels: int  # how far back it most likely began
    column: int
    band: tuple[float, float] | None  # the range of forecasts that is off, unless they all are
    rows: int  # in that band
    forecast: float
    observed: float

    @property
    def least_error(self) -> float:
        """The gap over all those labels, less what luck may have added: by the near end of a Wilson interval."""
        [low], [high] = wilson(np.array([self.observed]), np.array([self.rows]), SURE_Z)
        return float(max(low - self.forecast, self.forecast - high, 0)) * self.rows / self.labels


class CalibrationDetector:
    """Are these probabilities still calibrated? If they are, it alarms at most once in `threshold` labels on average.

    Rival forecasts, each a shifted or tilted copy of the model's, bet against it on every label. The alarm sounds when
    the Shiryaev–Roberts sum of their winnings passes the threshold (Shin, Ramdas and Rinaldo, "E-detectors", 2023).
    The result does not depend on how labels are batched.

    >>> ones = np.ones(100)
    >>> all_came_true = Forecasts(np.full((100, 1), 0.1), ones[:, None], ones, ones)
    >>> CalibrationDetector(threshold=1000).update(all_came_true) < 10
    True
    """

    def __init__(self, threshold: float, log_r: Floats | None = None) -> None:
        self.threshold = threshold
        self.log_r = np.empty(0) if log_r is None else log_r  # all of its state: a sum for each rival

    def update(self, forecasts: Forecasts) -> int | None:
        """The row at which the alarm sounds, if it does. It then starts afresh, and has not seen the later rows."""
        evidence = _evidence(forecasts)
        self.log_r = np.r_[self.log_r, np.full(evidence.shape[1], -np.inf)][: evidence.shape[1]]
        if (alarm := first_alarm(evidence, self.log_r, float(self.threshold))) == len(forecasts):
            return None
        self.log_r[:] = -np.inf
        return int(alarm)


def is_healthy(forecasts: Forecasts) -> bool:
    allowed = CLEARING_EVIDENCE + math.log(forecasts.p.shape[1])  # among many classes, one has some by luck
    return bool(_evidence(forecasts).sum(axis=0).max() <= allowed)


def find_change(forecasts: Forecasts) -> Change:
    """It most likely began where the best rival's evidence, summed back from the last row, peaks."""
    sums = np.cumsum(_evidence(forecasts)[::-1], axis=0)
    back, rival = divmod(int(sums.argmax()), sums.shape[1])
    recent, column = forecasts[-back - 1 :], rival // len(RIVAL_SLOPES)
    known = ~np.isnan(recent.hit[:, column])
    p, hit, w = recent.p[known, column], recent.hit[known, column], recent.weights[known] + 1e-300
    # Errors of slope cancel in the mean, so one range of forecasts is named if it is clearly further off.
    bands = [(p > low) & (p <= high) for low, high in BANDS]
    surprise = [abs((hit - p)[rows].sum()) / np.sqrt((p * (1 - p))[rows].sum() + 1) for rows in bands]
    worst = int(np.argmax(surprise)) if max(surprise) > 1.5 * surprise[0] else 0
    rows = bands[worst]
    forecast, observed = (float(np.average(values[rows], weights=w[rows])) for values in (p, hit))
    return Change(len(recent), column, None if rows.all() else BANDS[worst], int(rows.sum()), forecast, observed)


def _evidence(forecasts: Forecasts) -> Floats:
    """A column for each rival of each forecast. The alarm is on their mean, so that all share one budget."""
    columns = zip(np.ascontiguousarray(forecasts.p.T), np.ascontiguousarray(forecasts.hit.T), strict=True)
    return np.hstack([log_evidence(p, np.nan_to_num(hit), forecasts.stakes * ~np.isnan(hit)) for p, hit in columns])


class ShareDetector:
    """Are bad records, such as dead letters, a large share of the input?

    The share is read from how close together they lay in one partition, so that a backlog cannot distort it.
    """

    def __init__(self, share: float, window: int, recent: Iterable[int] = ()) -> None:
        self.share, self.enough, self.window = share, max(round(share * window), 2), window
        self.recent = deque(recent, window)

    def update(self, offset: int) -> int | None:
        """The number of records among which the last `enough` bad ones lay, if that is alarmingly few."""
        if self.recent and offset < self.recent[-1]:  # the log went back
            self.recent.clear()
        self.recent.append(offset)
        span = offset - self.recent[-self.enough] + 1 if len(self.recent) >= self.enough else 0
        return span if 0 < span <= self.enough / self.share else None

    @property
    def size(self) -> float:
        """Their share of a whole window, which a short burst cannot make large."""
        return (len(self.recent) - bisect(self.recent, self.recent[-1] - self.window)) / self.window
