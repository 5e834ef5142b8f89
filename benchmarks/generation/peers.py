"""Each peer samples the same rows at temperature 1, and gives its seconds without loading."""

import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig


class Work(NamedTuple):
    model: str
    prompts: list[list[int]]
    lengths: list[int]  # of each prompt's samples in turn

    @property
    def rows(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(len(self.lengths) // len(self.prompts))]

    def load(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.float32)


def generate(work: Work) -> float:
    """It computes every row until the longest ends."""
    model, longest = work.load(), max(work.lengths)
    rows = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, work.rows)), True, -1, "left")
    settings = {"do_sample": True, "top_k": 0, "min_new_tokens": longest, "max_new_tokens": longest}
    start = time.perf_counter()
    model.generate(rows.clamp(min=0), attention_mask=rows >= 0, **settings)
    return time.perf_counter() - start


def continuous_batching(work: Work) -> float:
    settings = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=max(work.lengths), eos_token_id=-1)
    batching = ContinuousBatchingConfig(page_size=32, num_blocks=2048, max_batch_tokens=512)
    with work.load().continuous_batching_context_manager(settings, continuous_batching_config=batching) as manager:
        start = time.perf_counter()
        for row, length in zip(work.rows, work.lengths, strict=True):
            manager.add_request(row, max_new_tokens=length)
        lengths = [len(manager.get_result().generated_tokens) for _ in work.lengths]
        seconds = time.perf_counter() - start
    if sorted(lengths) != sorted(work.lengths):
        raise RuntimeError("continuous batching did not sample the lengths that it was given")
    return seconds


def llama_cpp(work: Work, prefix: Path, unified: bool) -> float:
    """Through its C library, since its server cannot give a prompt's samples lengths of their own."""
    model, samples = work.load(), len(work.lengths) // len(work.prompts)
    with tempfile.TemporaryDirectory() as scratch:
        file, program = Path(scratch, "model.gguf"), Path(scratch, "sample")
        _write_gguf(model, file)
        library = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
        source = Path(__file__).with_name("llama.c")
        subprocess.run(["cc", "-O2", source, "-o", program, *library, "-Wl,--allow-shlib-undefined"], check=True)
        numbers = [torch.get_num_threads(), int(unified), len(work.prompts), samples, *work.lengths]
        numbers += [number for prompt in work.prompts for number in (len(prompt), *prompt)]
        text = " ".join(map(str, numbers))
        printed = subprocess.run([program, file], input=text, text=True, capture_output=True, check=True).stdout
    seconds, logit = map(float, printed.split())
    if abs(logit - model(torch.tensor(work.prompts[:1])).logits[0, -1].max().item()) > 0.01:
        raise RuntimeError("llama.cpp computed another model")
    return seconds


def _write_gguf(model: Any, file: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
