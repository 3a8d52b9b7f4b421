"""A monitor, fed with made-up scores and labels."""

import numpy as np
from scipy.special import expit, logit

from calibrant_models.drift.alerts import folded
from calibrant_models.drift.labels import Label
from calibrant_models.drift.monitor import Monitor, Scores
from calibrant_models.drift.settings import MonitorSettings
from calibrant_models.drift.store import Store
from calibrant_models.drift.windows import window

SETTINGS = MonitorSettings()


class Stream:
    """Scores drawn from a bundle's own reference, and labels drawn from those scores."""

    def __init__(self, bundle, path=None, settings=SETTINGS, card=None):
        self.bundle, self.card, self.state = bundle, card or bundle.card(), Store(path)
        self.monitor, self.rng, self.clock = Monitor(self.state, settings), np.random.default_rng(0), 0

    def score(self, ids, change=None, weights=None, version=np.nan, placeholder=False, deleted=False, versioned=True):
        spec = self.card.spec
        columns = spec.columns.model_copy(update={"version": "rev" if versioned else None})
        card = self.card.model_copy(update={"spec": spec.model_copy(update={"columns": columns})})
        logits = self.rng.choice(self.bundle.held_out.logits, len(ids))
        p = self.bundle.probabilities(logits)
        p, self.clock = change(p) if change else p, self.clock + len(ids)
        weights = np.ones(len(ids)) if weights is None else weights
        with self.state.transaction():
            times, marks = (
                self.clock + np.arange(len(ids)),
                (np.full(len(ids), v) for v in (version, placeholder, deleted)),
            )
            self.monitor.observe_scores(Scores(card, list(ids), times, p, logits, weights, *marks))
        return p

    def label(self, labels):
        with self.state.transaction():
            self.monitor.observe_labels(list(labels))

    def labelled(self, rows, shift=0.0):
        ids = [f"r{self.clock + row}" for row in range(rows)]
        truth = self.rng.uniform(size=rows) < expit(logit(self.score(ids)[:, 0]) + shift)
        return [Label(id_, "rollover", "yes" if y else "no") for id_, y in zip(ids, truth, strict=True)]

    def window(self, variable="rollover"):
        return window(self.state, self.card.bundle, variable, 1000)

    def alerts(self, *keys):
        """As they would be sent."""
        return [tuple(alert.content[key] for key in keys) for alert, _ in folded(self.state.alerts())]
