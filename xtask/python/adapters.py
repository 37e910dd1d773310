"""Adapters for tiny transformers models, each with the weights that PEFT merges from its files."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file
from support import fresh_folder, scrambled, write_expected

SIZES: dict[str, Any] = {"hidden_size": 4, "intermediate_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(is_tied: bool = False) -> Any:
    config = transformers.LlamaConfig(vocab_size=7, tie_word_embeddings=is_tied, **SIZES)
    return transformers.LlamaForCausalLM(config)


def gpt2() -> Any:
    config = transformers.GPT2Config(vocab_size=7, n_embd=4, n_layer=1, n_head=2, n_positions=3, n_inner=6)
    return transformers.GPT2Model(config)


def bert() -> Any:
    config = transformers.BertConfig(vocab_size=7, max_position_embeddings=3, **SIZES)
    return transformers.BertForSequenceClassification(config)


def vit() -> Any:
    return transformers.ViTForImageClassification(transformers.ViTConfig(image_size=2, patch_size=2, **SIZES))


def grown(model: Any) -> Any:
    model.resize_token_embeddings(9, mean_resizing=False)
    return model


def write(
    name: str,
    base: Any,
    targets: list[str],
    is_pickled: bool = False,
    adapted: Callable[[Any], Any] = lambda model: model,
    step: float = 0.3,
    **settings: Any,
) -> None:
    """`adapted` gives the module that the adapter wraps, and `step` how far training moves its tensors."""
    with fresh_folder(f"adapters/{name}"):
        scrambled(base).save_pretrained("base")
        if is_pickled:
            os.remove("base/model.safetensors")
            torch.save(base.state_dict(), "base/pytorch_model.bin")

        def reloaded() -> Any:
            return type(base).from_pretrained("base", dtype=torch.float32)

        config = peft.LoraConfig(target_modules=targets, r=2, lora_alpha=5, **settings)
        trained = peft.get_peft_model(adapted(reloaded()), config)
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter.data += step * torch.randn_like(parameter)
        trained.save_pretrained("adapter")
        os.remove("adapter/README.md")
        merged = reloaded()
        peft.PeftModel.from_pretrained(adapted(merged), "adapter").merge_and_unload()
        with tempfile.TemporaryDirectory() as folder:
            merged.save_pretrained(folder)
            write_expected(merged.state_dict() if is_pickled else load_file(f"{folder}/model.safetensors"))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    write("small_update_to_bf16", llama().bfloat16(), ["q_proj", "k_proj"], step=0.003)
    write("saved_embedding_of_tied_base", llama(is_tied=True), ["q_proj"], modules_to_save=["embed_tokens"])
    write("saved_embedding_of_tied_bin", llama(is_tied=True), ["q_proj"], True, modules_to_save=["embed_tokens"])
    write("saved_head_of_tied_base", llama(is_tied=True), ["q_proj"], modules_to_save=["lm_head"])
    write("embedding_of_tied_bin", llama(is_tied=True), ["embed_tokens"], is_pickled=True)
    write("head_of_tied_base", llama(is_tied=True), ["lm_head", "v_proj"])
    write("added_tokens", llama(), ["q_proj"], adapted=grown, modules_to_save=["embed_tokens", "lm_head"])
    write("added_tokens_of_tied_base", llama(is_tied=True), ["embed_tokens"], adapted=grown)
    write("all_biases", bert(), ["query"], task_type="SEQ_CLS", bias="all")
    write("without_the_head", llama(), ["up_proj"], adapted=lambda model: model.base_model)
    write("dora", llama(), ["q_proj", "down_proj", "embed_tokens"], use_dora=True)
    write("dora_on_conv1d", gpt2(), ["c_attn", "c_proj"], use_dora=True, fan_in_fan_out=True)
    write("renamed_in_memory", vit(), ["q_proj", "o_proj"])
