"""A local teacher: a model that judges whether a report entails a statement."""

import hashlib
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import joblib
import numpy as np
import torch
from scipy.special import expit, softmax

from calibrant_kernels.arrays import Floats
from calibrant_models.errors import UserError
from calibrant_models.teachers.teacher import Answer, Question

MOST_TOKENS, MOST_OF_A_REPORT = 512, 420
TOKENS_A_BATCH = 1024  # on a CPU, where larger batches fall out of the cache


class EntailmentTeacher:
    notes: Sequence[str] = ()

    def __init__(self, name: str) -> None:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import transformers

        transformers.logging.disable_progress_bar()
        # Before 5.23, transformers decorates DeBERTa with torch.jit.script, which torch has dropped. Later releases
        # need a newer click than Faust allows.
        vars(torch.jit).setdefault("script", lambda function: function)
        place, cuda = str(Path(name).expanduser()), torch.cuda.is_available()
        with _loading(name):
            labels = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False).id2label or {}
        if not (entails := [int(at) for at, label in labels.items() if label.lower().startswith("entail")]):
            raise UserError(f"The teacher {name!r} has no label 'entailment'. Choose an NLI or zero-shot model.")
        with _loading(name):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                place, split_special_tokens=True, trust_remote_code=False
            )
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                place, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
            )
        last_layers = b"".join(each.detach().numpy().tobytes() for each in list(model.parameters())[-4:])
        self.name, self.identity = name, hashlib.sha256(last_layers).hexdigest()
        self._model, self._entails, self._lock = (
            model.eval().to("cuda" if cuda else "cpu"),
            entails[0],
            threading.Lock(),
        )
        self.concurrency = 2 if cuda else joblib.cpu_count()
        self._batch_tokens = TOKENS_A_BATCH * (32 if cuda else 1)

    def answer(self, text: str, questions: Sequence[Question]) -> Iterator[Answer]:
        statements = [each.options or (each.description,) for each in questions]
        odds = self._log_odds(text, [statement for each in statements for statement in each])
        for own in np.split(odds, np.cumsum(list(map(len, statements)))[:-1]):
            yield (expit(own) if len(own) == 1 else softmax(own)).tolist() if np.isfinite(own).all() else None

    def _log_odds(self, text: str, statements: list[str]) -> Floats:
        """Of entailment against all else: what a report does not say, it does not entail."""
        with self._lock:  # a tokenizer keeps each call's settings
            premises = [self._premise(text)] * len(statements)
            pairs = self._tokenizer(
                premises, statements, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
            )
        torch.set_num_threads(1)  # each core has a report of its own
        step = max(self._batch_tokens // pairs["input_ids"].shape[1], 1)
        with torch.inference_mode():
            batches = (
                {name: part[at : at + step].to(self._model.device) for name, part in pairs.items()}
                for at in range(0, len(statements), step)
            )
            logits = torch.cat([self._model(**batch).logits for batch in batches]).double().cpu().numpy()
        others = np.logaddexp.reduce(np.delete(logits, self._entails, axis=1), axis=1)
        return np.asarray(logits[:, self._entails] - others)

    def _premise(self, text: str) -> str:
        """Without shouting, which these models read badly. A long report keeps its head and its tail."""
        if sum(map(str.isupper, text)) > sum(map(str.islower, text)):
            text = text.lower()
        spans = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if len(spans := spans["offset_mapping"]) <= MOST_OF_A_REPORT:
            return text
        return f"{text[: spans[MOST_OF_A_REPORT // 2][0]]} {text[spans[-MOST_OF_A_REPORT // 2][0] :]}"


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and OSError
        raise UserError(
            f"Cannot load the teacher {name!r} ({type(error).__name__}). Give --teacher an entailment model's "
            "name on huggingface.co, its folder, or an endpoint's URL that begins with http."
        ) from None
