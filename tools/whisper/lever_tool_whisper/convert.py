"""Fetches a Whisper model's safetensors, and converts them to CTranslate2's format with 8-bit weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec
from numpy.typing import NDArray
from safetensors.numpy import load_file

from lever.captool.models import ModelFolder, download

# The default model is pinned. The weights of the others are checked against the hash that the hub gives.
_EXPECTED_HASHES = {
    "whisper-base": {
        "config.json": "a153c53883a6799b6f056b4a8d1a515c9926d03994682ba88a7616618d7da0c1",
        "generation_config.json": "444b3f636d2fff89dd9ecf549e2a085b61f7ff0fa0246d4628bac6a3b8cc9ba4",
        "model.safetensors": "07cadb9f25677c8d50df603e66a98fbd842cce45047139baeb16e6219a1e807b",
        "tokenizer.json": "27fc476bfe7f17299480be2273fc0608e4d5a99aba2ab5dec5374b4482d1a566",
    }
}


def fetch_model(model_directory: ModelFolder) -> None:
    def download_file(name: str) -> Path:
        return download(
            f"openai/{model_directory.name}", name, sha256=_EXPECTED_HASHES.get(model_directory.name, {}).get(name)
        )

    config, generation = (
        json.loads(download_file(name).read_bytes()) for name in ("config.json", "generation_config.json")
    )
    tokenizer = download_file("tokenizer.json")
    spec = WhisperSpec(
        *(config[f"{component}_{n}"] for component in ("encoder", "decoder") for n in ("layers", "attention_heads"))
    )
    _WeightLoader(load_file(download_file("model.safetensors"))).load_spec(spec)
    spec.register_vocabulary(_build_vocabulary(json.loads(tokenizer.read_bytes()), config["vocab_size"]))
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.config.alignment_heads = generation.get("alignment_heads", [])
    spec.validate()
    spec.optimize(quantization="int8")
    with tempfile.TemporaryDirectory(prefix="lever-") as scratch:
        spec.save(scratch)
        model_directory.install({path.name: path for path in (*Path(scratch).iterdir(), tokenizer)})


def _build_vocabulary(tokenizer: dict[str, Any], count: int) -> list[str]:
    tokens_by_id = {id: token for token, id in tokenizer["model"]["vocab"].items()}
    tokens_by_id |= {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    # Older tokenizers omit the timestamps, which come last.
    return [tokens_by_id.get(id, f"<|{(id - len(tokens_by_id)) * 0.02:.2f}|>") for id in range(count)]


class _WeightLoader:
    def __init__(self, tensors: dict[str, NDArray[Any]]) -> None:
        self._tensors = tensors

    def load_spec(self, spec: Any) -> None:
        for name, component in (("encoder", spec.encoder), ("decoder", spec.decoder)):
            component.position_encodings.encodings = self._pop_tensor(f"{name}.embed_positions.weight")
            self._load_layer_norm(component.layer_norm, f"{name}.layer_norm")
            for number, layer in enumerate(component.layer):
                self._load_layer(layer, f"{name}.layers.{number}")
        self._load_linear(spec.encoder.conv1, "encoder.conv1")
        self._load_linear(spec.encoder.conv2, "encoder.conv2")
        spec.decoder.embeddings.weight = spec.decoder.projection.weight = self._pop_tensor(
            "decoder.embed_tokens.weight"
        )

    def _load_layer(self, layer: Any, name: str) -> None:
        self._load_attention(layer.self_attention, f"{name}.self_attn", ("qkv", ["out"]))
        if name.startswith("decoder"):
            self._load_attention(layer.attention, f"{name}.encoder_attn", ("q", "kv", ["out"]))
        self._load_layer_norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")
        self._load_linear(layer.ffn.linear_0, f"{name}.fc1")
        self._load_linear(layer.ffn.linear_1, f"{name}.fc2")

    def _load_attention(self, spec: Any, name: str, groups: tuple[str | list[str], ...]) -> None:
        self._load_layer_norm(spec.layer_norm, f"{name}_layer_norm")
        for linear, group in zip(spec.linear, groups, strict=True):
            self._load_linear(linear, *(f"{name}.{part}_proj" for part in group))

    def _load_linear(self, spec: Any, *names: str) -> None:
        """Several projections of one input are stacked into one. The keys' projection has no bias."""
        weights = [self._pop_tensor(f"{name}.weight") for name in names]
        zeros = np.zeros(len(weights[0]), np.float32)
        spec.weight = np.concatenate(weights)
        spec.bias = np.concatenate(
            [zeros if name.endswith("k_proj") else self._pop_tensor(f"{name}.bias") for name in names]
        )

    def _load_layer_norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self._pop_tensor(f"{name}.weight"), self._pop_tensor(f"{name}.bias")

    def _pop_tensor(self, name: str) -> NDArray[np.float32]:
        return self._tensors.pop(f"model.{name}").astype(np.float32, copy=False)
