"""The embedding model. Importing this needs the `routing` extra."""

import contextlib
import hashlib
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

MODEL_REPOSITORY = "Xenova/all-MiniLM-L6-v2"

Vectors = NDArray[np.float32]


def fetch_model_files(*, force_download: bool) -> tuple[Path, Path]:
    """Return the tokenizer and weights paths, downloading them only if they are missing or `force_download` is set."""
    return _fetch_file("tokenizer.json", force_download), _fetch_file("onnx/model_quantized.onnx", force_download)


def _fetch_file(name: str, force_download: bool) -> Path:
    if not force_download:
        with contextlib.suppress(FileNotFoundError):
            return Path(hf_hub_download(MODEL_REPOSITORY, name, local_files_only=True))
    return Path(hf_hub_download(MODEL_REPOSITORY, name, token=False, force_download=force_download))


class EmbeddingModel:
    """A thread-safe text embedding model."""

    def __init__(self, tokenizer_path: Path, weights_path: Path) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the texts are short, and the broker needs the other cores
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(weights_path, options, providers=["CPUExecutionProvider"])
        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        with weights_path.open("rb") as file:
            self.digest = hashlib.file_digest(file, "sha256").digest()
        self.dimension_count = len(self.embed("", 2))

    def embed(self, text: str, max_tokens: int) -> Vectors:
        """Return the unit vector of the first `max_tokens` tokens of `text`."""
        ids = self._tokenizer.encode(text).ids
        batch = np.array([ids[:-1][: max_tokens - 1] + ids[-1:]], dtype=np.int64)
        inputs = {"input_ids": batch, "attention_mask": np.ones_like(batch), "token_type_ids": np.zeros_like(batch)}
        return normalize_vectors(self._session.run(None, inputs)[0][0].mean(axis=0))


def normalize_vectors(vectors: Vectors) -> Vectors:
    scaled: Vectors = vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)
    return scaled
