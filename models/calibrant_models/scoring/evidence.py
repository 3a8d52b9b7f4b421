"""The sentence that most supports a probability, found by leaving each one out in turn (occlusion)."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logit

from calibrant_kernels.arrays import Floats
from calibrant_kernels.maps import class_log_odds
from calibrant_models.bundle import Bundle
from calibrant_models.encoders.text.rtf import without_rtf
from calibrant_models.encoders.text.sentences import sentences
from calibrant_models.scoring.network import Encoded, Network

REPORTS_A_STEP = 128
LEAST_RISE = 1.0  # in log odds, over the rate among all reports
LEAST_DROP = 0.01  # a smaller one may be rounding


def find_evidence(
    bundle: Bundle, network: Network, texts: Sequence[str | None], encoded: Encoded
) -> dict[str, list[str | None]]:
    """For each variable and report. Of a binary variable it is evidence for yes, and of another for the answer."""
    spans, p = bundle.schema.spans, bundle.probabilities(encoded.logits)
    usual = bundle.probabilities(bundle.held_out.logits).mean(axis=0)
    likely = (p > np.maximum(usual, 0.5)) | (logit(p) > logit(usual) + LEAST_RISE)
    supported = {
        name: likely[np.arange(len(p)), span.start + p[:, span].argmax(axis=1)] for name, span in spans.items()
    }
    rows = np.flatnonzero(encoded.ok & np.any(list(supported.values()), axis=0)).tolist()
    found: dict[str, list[str | None]] = {name: [None] * len(texts) for name in spans}
    for start in range(0, len(rows), REPORTS_A_STEP):
        split = {row: sentences(without_rtf(texts[row] or "")) for row in rows[start : start + REPORTS_A_STEP]}
        shortened = [" ".join(own[:at] + own[at + 1 :]) for own in split.values() for at in range(len(own))]
        ids = network.reader.tokenize(shortened).ids
        logits, ends = bundle.head.logits(network.embed(ids)), np.cumsum(list(map(len, split.values())))
        for (row, own), end in zip(split.items(), ends.tolist(), strict=True):
            without = slice(end - len(own), end)
            nothing_left = np.array([len(each) == 0 for each in ids[without]])
            for name in (name for name in spans if supported[name][row]):
                span = spans[name]
                odds = _log_odds(np.vstack([encoded.logits[row], logits[without]])[:, span], int(p[row, span].argmax()))
                drops = np.where(nothing_left, np.inf, odds[0] - odds[1:])
                found[name][row] = own[drops.argmax()].strip() if drops.max() > LEAST_DROP else None
    return found


def _log_odds(logits: Floats, answer: int) -> Floats:
    """Before calibration, whose limits on certainty would hide the differences."""
    return logits[:, 0] if logits.shape[1] == 1 else class_log_odds(np.ascontiguousarray(logits, np.float64))[:, answer]
