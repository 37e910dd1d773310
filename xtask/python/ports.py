"""PyTorch's outputs for the five ports, on the inputs of `examples/assets`. This downloads the models."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from support import ROOT, fresh_folder

ASSETS = ROOT / "examples" / "assets"
INPUTS = json.loads((ASSETS / "inputs.json").read_text())
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MOST_SAMPLES = 1600


def strictly(kind: Any, name: str, **options: Any) -> Any:
    model, info = kind.from_pretrained(name, output_loading_info=True, **options)
    assert not any(info.values()), f"{name}: {info}"
    return model


def minilm(name: str = MINILM) -> dict[str, torch.Tensor]:
    batch = transformers.AutoTokenizer.from_pretrained(name)(INPUTS["sentences"], padding=True, return_tensors="pt")
    states = strictly(transformers.AutoModel, name)(**batch).last_hidden_state
    return {"minilm": torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))}


def resnet(weights: dict[str, torch.Tensor] | None = None) -> dict[str, torch.Tensor]:
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=weights is None).eval()
    if weights is not None:
        model.load_state_dict(weights, strict=True)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    pixels = torch.tensor(np.array(Image.open(ASSETS / "clock.png").convert("RGB"))) / 255
    return {"resnet": model(((pixels - mean) / std).permute(2, 0, 1)[None])}


def next_token_logits(name: str, text: str, is_chat: bool) -> torch.Tensor:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    if is_chat:
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
    model: Any = strictly(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    return model(**tokenizer(text, return_tensors="pt")).logits[:, -1]


def language_models(
    gpt2: str = "distilbert/distilgpt2", smollm: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> dict[str, torch.Tensor]:
    return {
        "gpt2": next_token_logits(gpt2, INPUTS["prompt"], False),
        "smollm": next_token_logits(smollm, INPUTS["question"], True),
    }


def whisper(name: str = "openai/whisper-tiny") -> dict[str, torch.Tensor]:
    with wave.open(str(ASSETS / "speech.wav")) as audio:
        samples = np.frombuffer(audio.readframes(audio.getnframes()), np.int16) / 32768
    processor: Any = transformers.WhisperProcessor.from_pretrained(name)
    mel = processor(samples, sampling_rate=16000, return_tensors="pt").input_features
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = torch.tensor([processor.tokenizer.convert_tokens_to_ids(prompt)])
    model: Any = strictly(transformers.WhisperForConditionalGeneration, name)

    def run(label: str) -> dict[str, torch.Tensor]:
        output = model(mel, decoder_input_ids=ids)
        return {f"{label} encoder": output.encoder_last_hidden_state, f"{label} decoder": output.logits[:, -1]}

    stock = run("stock whisper")
    with as_in_candle(model):
        return run("whisper") | stock


@contextlib.contextmanager
def as_in_candle(whisper: Any) -> Iterator[None]:
    """candle-transformers has GELU's tanh form, and computes the positions that the file holds rounded to f16."""
    table = whisper.model.encoder.embed_positions.weight
    table.data.copy_(transformers.models.whisper.modeling_whisper.sinusoids(*table.shape))
    for module in whisper.modules():
        if hasattr(module, "activation_fn"):
            module.activation_fn = torch.nn.GELU("tanh")
    tanh_gelu = functools.partial(torch.nn.functional.gelu, approximate="tanh")
    with mock.patch.object(torch.nn.functional, "gelu", tanh_gelu):
        yield


def sampled(output: torch.Tensor) -> dict[str, Any]:
    """An odd stride visits every column of a tensor whose width is a power of two times three."""
    stride = next(n for n in range(-(-output.numel() // MOST_SAMPLES), output.numel()) if n % 2 and n % 3)
    values = [float(f"{value:.8g}") for value in output.flatten()[::stride].tolist()]
    return {"count": output.numel(), "largest": output.abs().max().item(), "stride": stride, "values": values}


def save_minilm_with_torch(folder: Path) -> None:
    """A folder like the Hub's, with a `torch.save` of the model in place of its safetensors."""
    model: Any = transformers.AutoModel.from_pretrained(MINILM)
    model.config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def write_references() -> None:
    with fresh_folder("ports"), torch.no_grad():
        outputs = minilm() | resnet() | language_models() | whisper()
        Path("expected.json").write_text(json.dumps({name: sampled(output) for name, output in outputs.items()}) + "\n")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        save_minilm_with_torch(Path(sys.argv[1]))
    else:
        write_references()
