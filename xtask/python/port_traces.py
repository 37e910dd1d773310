"""Records a trace of each of the five ports' models: `port_traces.py FOLDER`. This downloads the models."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from ports import INPUTS, MINILM, as_in_candle, strictly
from traces import QUICKLY


def record_text(path: Path, kind: Any, name: str) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(INPUTS["sentences"]), return_tensors="pt").input_ids
    QUICKLY.record(strictly(kind, name, dtype=torch.float32), path, input_ids=ids)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    record_text(folder / "minilm.pt", transformers.AutoModel, MINILM)
    record_text(folder / "gpt2.pt", transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    record_text(folder / "smollm.pt", transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    QUICKLY.record(resnet, folder / "resnet.pt", torch.randn(1, 3, 224, 224))
    whisper = strictly(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    with as_in_candle(whisper):
        QUICKLY.record(whisper.model.encoder, folder / "whisper.pt", torch.randn(1, 80, 3000) * 0.3)
