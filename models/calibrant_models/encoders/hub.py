"""A pretrained model's files, from a local folder or the Hugging Face hub. What is downloaded is kept."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from calibrant_kernels.arrays import Floats
from calibrant_models.errors import UserError
from calibrant_models.files import cache_folder, sha256_of, write_atomically

WEIGHTS = "model.safetensors"


def encoder_file(encoder: str, filename: str) -> Path:
    folder = Path(encoder).expanduser()
    if folder.is_dir():
        if not (folder / filename).is_file():
            raise UserError(f"The encoder folder {encoder} has no {filename}. Save the model with transformers.")
        return folder / filename
    with _fetching(encoder, filename):
        from huggingface_hub import hf_hub_download

        return _downloaded(encoder, filename) or Path(hf_hub_download(encoder, filename))


def revision_of(encoder: str) -> str:
    """The hub's cache keeps each file under its commit. A folder has only its weights to go by."""
    if Path(encoder).expanduser().is_dir():
        return f"sha256:{sha256_of(encoder_file(encoder, WEIGHTS))}"
    return encoder_file(encoder, "config.json").parent.name


def read_tensors(encoder: str, wanted: Callable[[str], bool], *, part: str | None = None) -> dict[str, Floats]:
    """Those with a wanted name, in float32.

    If `part` names that choice, only they are downloaded, and they are kept under that name.
    """
    if part is None or Path(encoder).expanduser().is_dir() or _downloaded(encoder, WEIGHTS):
        path = encoder_file(encoder, WEIGHTS)
    elif not (path := cache_folder("encoders") / encoder / revision_of(encoder) / f"{part}.safetensors").exists():
        write_atomically(path, safetensors.numpy.save(_download_tensors(encoder, wanted)))
    stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    return {name: _float32(each["data"], each["dtype"], each["shape"]) for name, each in stored if wanted(name)}


def _download_tensors(encoder: str, wanted: Callable[[str], bool]) -> dict[str, Floats]:
    revision, tensors = revision_of(encoder), {}
    with _fetching(encoder, WEIGHTS):
        import huggingface_hub as hub
        from huggingface_hub.file_download import http_get
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hub.hf_hub_url(encoder, WEIGHTS, revision=revision)
        listed = hub.parse_safetensors_file_metadata(encoder, WEIGHTS, revision=revision).tensors
        header_bytes = (hub.get_hf_file_metadata(url).size or 0) - max(each.data_offsets[1] for each in listed.values())
        for name in filter(wanted, listed):
            start, end = (header_bytes + offset for offset in listed[name].data_offsets)
            headers, data = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"}, io.BytesIO()
            http_get(url, data, headers=headers, expected_size=end - start, displayed_filename=name)
            tensors[name] = _float32(data.getvalue(), listed[name].dtype, listed[name].shape)
    return tensors


def _downloaded(encoder: str, filename: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(encoder, filename)
    return Path(cached) if isinstance(cached, str) else None


@contextmanager
def _fetching(encoder: str, filename: str) -> Iterator[None]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        yield
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and OSError
        raise UserError(
            f"Cannot fetch the encoder {encoder!r} ({filename}: {type(error).__name__}). Check the name and "
            "your access to huggingface.co, or copy its config.json, tokenizer.json and model.safetensors "
            "into a folder and pass that folder as --encoder."
        ) from None


def _float32(data: bytes, dtype: str, shape: list[int]) -> Floats:
    if dtype == "BF16":  # NumPy has no such type; it is the upper half of a float32
        flat = (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4")
    else:
        flat = np.frombuffer(data, {"F16": "<f2", "F32": "<f4", "F64": "<f8"}[dtype])
    return np.asarray(flat, np.float32).reshape(shape)
