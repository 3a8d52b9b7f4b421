"""A bundle: a folder that binds an encoder to its calibrators, so that neither is deployed alone."""

import hashlib
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from safetensors.numpy import load, save

from calibrant_kernels.arrays import Floats, Ints
from calibrant_models.calibration.maps import Calibration, FullMap
from calibrant_models.card import Card, Reference
from calibrant_models.encoders.bert import weights as bert
from calibrant_models.encoders.conv import weights as conv
from calibrant_models.encoders.encoder import Encoder
from calibrant_models.encoders.head import Extent, Head
from calibrant_models.encoders.text.familiarity import Vocabulary, has_other_script
from calibrant_models.encoders.text.reader import TextReader
from calibrant_models.errors import UserError
from calibrant_models.files import atomic_folder
from calibrant_models.lineage import Lineage
from calibrant_models.policy import Policy
from calibrant_models.reports.kept import KeptType
from calibrant_models.schema import DEFAULT_ENCODER, Schema
from calibrant_models.stored import FloatArray, IntArray, Stored, check_format

FORMAT = 2
MANIFEST, REPORT = "manifest.json", "report.html"
FILES = (
    "tokenizer.json",
    "encoder.json",
    "encoder.safetensors",
    "head.safetensors",
    "calibrators.json",
    "probes.json",
    "reference.json",
    "training.json",
)
KINDS: dict[str, tuple[type[Encoder], type]] = {
    "bert": (bert.Bert, bert.Architecture),
    "conv": (conv.Conv, conv.Architecture),
}
REFERENCE_ROWS = 2000
QUANTILES = 100


class Probes(Stored):
    """Texts of our own and their float32 embeddings, against which each backend is checked."""

    texts: tuple[str, ...]
    embeddings: FloatArray
    allows_bf16: bool | None = None  # None until bf16 has been tried on real reports


class TrainingTexts(Stored):
    """What is known of the texts that the bundle was fitted on. Bundles of format 1 know nothing."""

    vocabulary: Vocabulary | None = None
    extent: Extent | None = None  # for a frozen encoder
    fingerprints: IntArray | None = None
    calibrated_on: IntArray = np.zeros(0, np.int64)  # those among them that neither the encoder nor the head saw
    recalibrated_on: IntArray = np.zeros(0, np.int64)  # the fingerprints of texts that only later calibrators saw


class HeldOut(Stored):
    """Logits of reports that the model was not trained on. The monitor's reference is drawn from them."""

    logits: FloatArray
    unscored_share: float
    large_weight: float
    group_spreads: dict[str, FloatArray] = {}  # for each column that reports can be grouped by, of each probability

    @classmethod
    def sample(cls, logits: Floats, weights: Floats, unscored_share: float) -> "HeldOut":
        rows = np.random.default_rng(0).permutation(len(logits))[:REFERENCE_ROWS]
        large = float(np.quantile(weights, 0.99))
        return cls(logits=logits[rows].astype(np.float64).round(4), unscored_share=unscored_share, large_weight=large)


@dataclass(frozen=True)
class Bundle:
    schema: Schema
    kept: dict[str, KeptType]
    encoder: Encoder
    head: Head
    calibrations: dict[str, Calibration]
    probes: Probes
    held_out: HeldOut
    figures: dict[str, Any]  # how it was made, and how it did
    training: TrainingTexts = field(default_factory=TrainingTexts)
    lineage: Lineage | None = None  # bundles of format 1 have none
    stored_manifest: bytes | None = None  # as read, so that the id never depends on how this release writes

    @cached_property
    def manifest(self) -> bytes:
        return self.stored_manifest or self._manifest(self._files())

    @cached_property
    def id(self) -> str:
        content = orjson.loads(self.manifest)
        return _sha256(_as_json(content) if content.pop("lineage", None) else self.manifest)[:16]

    @property
    def model_id(self) -> str:
        return str(orjson.loads(self.manifest)["model"])

    @property
    def trained_on(self) -> Ints:
        """The fingerprints of the texts that its encoder or head has seen."""
        known = self.training.fingerprints
        return np.setdiff1d(np.zeros(0, np.int64) if known is None else known, self.training.calibrated_on)

    def reader(self) -> TextReader:
        # Without a vocabulary, an English encoder and a schema in Latin letters are all that tell of the reports.
        latin = self.schema.text.encoder == DEFAULT_ENCODER and not has_other_script(self.schema.model_dump_json())
        vocabulary = self.training.vocabulary
        return TextReader(
            self.encoder.tokenizer_json, self.schema.text, vocabulary, latin_only=latin and not vocabulary
        )

    def probabilities(self, logits: Floats) -> Floats:
        """Calibrated, in the layout of the logits."""
        return np.hstack([self.calibrations[name].apply(logits[:, span]) for name, span in self.schema.spans.items()])

    def card(self, policy: Policy | None = None) -> Card:
        p, rules = self.probabilities(self.held_out.logits), {} if policy is None else policy.root
        shares = {name: rule.shares(p[:, self.schema.spans[name]]) for name, rule in rules.items() if rule.actions}
        reference = Reference(
            rows=len(p),
            quantiles=np.quantile(p, (np.arange(QUANTILES) + 0.5) / QUANTILES, axis=0).round(5),
            action_shares=shares,
            unscored_share=self.held_out.unscored_share,
            large_weight=self.held_out.large_weight,
        )
        errors = np.concatenate([self.calibrations[name].shared_error for name in self.schema.variables])
        return Card(
            bundle=self.id,
            model=self.model_id,
            spec=self.schema,
            kept=self.kept,
            policy=policy,
            reference=reference,
            shared_error=errors,
            group_spreads=self.held_out.group_spreads,
            maps={name: FullMap(**dict(each)) for name, each in self.calibrations.items()},
        )

    def save(self, path: Path, report: str | None = None) -> None:
        """The report is for people. It lies in the folder, and is no part of the bundle's id."""
        check_replaceable(path)
        files = self._files()
        files |= {MANIFEST: self._manifest(files)} | ({REPORT: report.encode()} if report else {})
        with atomic_folder(path) as folder:
            for name, content in files.items():
                (folder / name).write_bytes(content)

    def _files(self) -> dict[str, bytes]:
        head = {name: np.ascontiguousarray(array, np.float32) for name, array in asdict(self.head).items()}
        contents = (
            self.encoder.tokenizer_json.encode(),
            orjson.dumps(self.encoder.architecture),
            save({name: np.ascontiguousarray(tensor) for name, tensor in self.encoder.tensors.items()}),
            save(head),
            orjson.dumps({name: each.model_dump() for name, each in self.calibrations.items()}),
            self.probes.model_dump_json().encode(),
            self.held_out.model_dump_json().encode(),
            self.training.model_dump_json().encode(),
        )
        return dict(zip(FILES, contents, strict=True))

    def _manifest(self, files: dict[str, bytes]) -> bytes:
        hashes = {name: _sha256(content) for name, content in files.items()}
        model = [self.schema.text.model_dump(exclude={"encoder"}), *(hashes[name] for name in FILES[:4])]
        manifest = {
            "format": FORMAT,
            "model": _sha256(orjson.dumps(model))[:16],
            "schema": self.schema.model_dump(),
            "kept": self.kept,
            "files": hashes,
            "figures": self.figures,
        }
        return _as_json(manifest | ({"lineage": self.lineage.model_dump()} if self.lineage else {}))


def check_replaceable(path: Path) -> None:
    """A bundle may take the place of another, but of nothing else."""
    if path.exists() and (not path.is_dir() or {f.name for f in path.iterdir()} - {*FILES, MANIFEST, REPORT}):
        raise UserError(f"{path} exists and is not just a bundle, so it is left alone. Choose another --out.")
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.resolve().parent, os.W_OK):
        raise UserError(f"The folder of {path} is not writable. Choose another --out.")


def load_bundle(path: Path) -> Bundle:
    folder = path.resolve()  # once, in case a link is repointed meanwhile
    try:
        stored = (folder / MANIFEST).read_bytes()
        manifest = orjson.loads(stored)
        version = manifest["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is not a bundle: it has no readable {MANIFEST}. `calibrant train` makes one."
        ) from None
    check_format(path, version, FORMAT)

    def verified(name: str) -> bytes:
        content = (folder / name).read_bytes() if (folder / name).is_file() else None
        if content is None or _sha256(content) != manifest["files"][name]:
            problem = "is missing" if content is None else "does not match its hash"
            raise UserError(f"The bundle {path} is damaged: {name} {problem}. Copy or train it again.")
        return content

    try:
        schema, calibrators = Schema.model_validate(manifest["schema"]), orjson.loads(verified("calibrators.json"))
        architecture = orjson.loads(verified("encoder.json"))
        kind, shape = KINDS[architecture.get("kind", "bert")]
        probes, training = Probes.model_validate_json(verified("probes.json")), TrainingTexts()
        if version > 1:
            training = TrainingTexts.model_validate_json(verified("training.json"))
        elif probes.allows_bf16:  # format 1 said so whether or not it had been tried
            probes = probes.model_copy(update={"allows_bf16": None})
        return Bundle(
            schema,
            manifest["kept"],
            kind(shape(**architecture), load(verified("encoder.safetensors")), verified("tokenizer.json").decode()),
            Head(**load(verified("head.safetensors"))),
            {name: Calibration.model_validate(calibrators[name]) for name in schema.variables},
            probes,
            HeldOut.model_validate_json(verified("reference.json")),
            manifest["figures"],
            training,
            Lineage.model_validate(manifest["lineage"]) if "lineage" in manifest else None,
            stored,
        )
    except UserError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"The bundle {path} is damaged or incomplete ({error!r}). Copy or train it again.") from None


def _as_json(manifest: dict[str, Any]) -> bytes:
    return orjson.dumps(manifest, option=orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
