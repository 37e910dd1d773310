"""Exports models for `cargo xtask ports`: `small FOLDER [NAME...]` with random weights, or `real` from the Hub."""

from __future__ import annotations

import sys
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
import transformers as hf
from support import ROOT
from torch import nn

sys.path.append(str(ROOT / "crates" / "pytorch-record" / "src" / "debug" / "trace"))
from record_trace import export  # noqa: E402

Samples = list[dict[str, Any]]


@dataclass
class Case:
    model: Callable[[], nn.Module]
    samples: Callable[[], Samples]
    weights: str = ""


def text(**more: Any) -> Samples:
    samples = []
    for batch, length in (2, 9), (3, 14):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[1, -2:] = 0
        samples.append({"input_ids": torch.randint(5, 60, (batch, length)), "attention_mask": mask, **more})
    return samples


def cached() -> Samples:
    return text(use_cache=True)


def translation() -> Samples:
    return [s | {"decoder_input_ids": torch.randint(5, 60, (len(s["input_ids"]), 5 + n))} for n, s in enumerate(text())]


def images(name: str, *sizes: tuple[int, int]) -> Callable[[], Samples]:
    return lambda: [{name: torch.randn(2 + n, 3, *sizes[n % len(sizes)])} for n in range(2)]


def sound() -> Samples:
    with wave.open(str(ROOT / "examples" / "assets" / "speech.wav")) as file:
        speech = torch.frombuffer(bytearray(file.readframes(32000)), dtype=torch.int16).float()
    speech = (speech - speech.mean()) / speech.std()
    return [{"input_values": speech[:16000].view(2, -1)}, {"input_values": speech[None]}]


def tiny(kind: str, head: Any, samples: Callable[[], Samples], **settings: Any) -> Case:
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = sizes | {"intermediate_size": 48, "pad_token_id": 0, "initializer_range": 0.2} | settings
    return Case(lambda: head.from_config(hf.AutoConfig.for_model(kind, **config)), samples)


def decoder(kind: str, samples: Callable[[], Samples] = text, **settings: Any) -> Case:
    return tiny(kind, hf.AutoModelForCausalLM, samples, **{"num_key_value_heads": 2} | settings)


def from_timm(name: str, *sizes: tuple[int, int]) -> Case:
    return Case(lambda: timm.create_model(name, num_classes=10), images("x", *sizes))


def from_torchvision(name: str, *sizes: tuple[int, int], **settings: Any) -> Case:
    return Case(lambda: torchvision.models.get_model(name, num_classes=10, **settings), images("x", *sizes))


def from_hub(name: str, head: Any, samples: Callable[[], Samples]) -> Case:
    return Case(lambda: head.from_pretrained(name, dtype=torch.float32), samples, f"hf://{name}")


SEQ2SEQ = {"encoder_layers": 2, "decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.2}
SEQ2SEQ |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 0}
SOUND = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
TWO_SIZES = (96, 128), (160, 112)

SMALL = {
    "albert": tiny("albert", hf.AutoModelForMaskedLM, text, embedding_size=16),
    "electra": tiny("electra", hf.AutoModelForSequenceClassification, text, embedding_size=16),
    "deberta": tiny("deberta-v2", hf.AutoModel, text, relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "mpnet": tiny("mpnet", hf.AutoModel, text),
    "roformer": tiny("roformer", hf.AutoModel, text),
    "mistral": decoder("mistral", cached, sliding_window=6),
    "qwen2": decoder("qwen2", cached, tie_word_embeddings=True),
    "gemma2": decoder("gemma2", head_dim=8, sliding_window=6, attn_implementation="eager"),
    "phi": decoder("phi"),
    "phi3": decoder("phi3"),
    "gpt_neox": decoder("gpt_neox", cached),
    "gptj": decoder("gptj", rotary_dim=4),
    "opt": decoder("opt", ffn_dim=48, word_embed_proj_dim=16),
    "bloom": decoder("bloom"),
    "falcon": decoder("falcon"),
    "olmo2": decoder("olmo2"),
    "cohere": decoder("cohere"),
    "mixtral": decoder("mixtral", num_local_experts=4),
    "marian": tiny("marian", hf.AutoModelForSeq2SeqLM, translation, **SEQ2SEQ),
    "hubert": tiny("hubert", hf.AutoModel, sound, **SOUND),
    "wavlm": tiny("wavlm", hf.AutoModel, sound, **SOUND),
    "beit": tiny(
        "beit", hf.AutoModel, images("pixel_values", (32, 32)), image_size=32, use_relative_position_bias=True
    ),
    "yolos": tiny("yolos", hf.AutoModelForObjectDetection, images("pixel_values", *TWO_SIZES), image_size=[64, 64]),
    "densenet": from_torchvision("densenet121", *TWO_SIZES),
    "shufflenet": from_torchvision("shufflenet_v2_x0_5", *TWO_SIZES),
    "squeezenet": from_torchvision("squeezenet1_1", *TWO_SIZES),
    "googlenet": from_torchvision("googlenet", *TWO_SIZES, aux_logits=False, init_weights=True),
    "lraspp": Case(
        lambda: torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None),
        images("input", *TWO_SIZES),
    ),
    "regnet": from_timm("regnety_002", *TWO_SIZES),
    "mobilevit": from_timm("mobilevit_xxs", (128, 128)),
    "poolformer": from_timm("poolformer_s12", *TWO_SIZES),
    "levit": from_timm("levit_128s", (224, 224)),
    "nfnet": from_timm("test_nfnet", *TWO_SIZES),
}

REAL = {
    "bert": from_hub("google-bert/bert-base-uncased", hf.AutoModel, text),
    "dinov2": from_hub("facebook/dinov2-small", hf.AutoModel, images("pixel_values", (112, 140), (168, 126))),
    "wav2vec2": from_hub("facebook/wav2vec2-base-960h", hf.AutoModelForCTC, sound),
    "t5": from_hub("google-t5/t5-small", hf.AutoModelForSeq2SeqLM, translation),
    "detr": from_hub("facebook/detr-resnet-50", hf.AutoModelForObjectDetection, images("pixel_values", *TWO_SIZES)),
    "smollm": from_hub("HuggingFaceTB/SmolLM2-135M-Instruct", hf.AutoModelForCausalLM, cached),
    "minilm": from_hub("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, text),
    "resnet": Case(
        lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
        images("x", *TWO_SIZES),
        "hf://timm/resnet18.a1_in1k",
    ),
}


def write(name: str, case: Case, folder: Path) -> None:
    """NAME.source names the checkpoint."""
    torch.manual_seed(0)
    model = case.model().eval()
    first, second = case.samples()
    export(model, folder / f"{name}.pt2", first, second)
    source = case.weights or str(folder / f"{name}.weights")
    if isinstance(model, hf.PreTrainedModel) and not case.weights:
        model.save_pretrained(source)
    elif not case.weights:
        torch.save(model.state_dict(), source)
    (folder / f"{name}.source").write_text(source)


if __name__ == "__main__":
    kind, out, *names = sys.argv[1:]
    cases = {"small": SMALL, "real": REAL}[kind]
    for chosen in names or cases:
        print("exporting", chosen, flush=True)
        write(chosen, cases[chosen], Path(out).resolve())
