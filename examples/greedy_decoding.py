"""Decodes greedily with an unmodified language model. The whole generation is one while_loop over a key-value cache.

It needs `pip install transformers`, and downloads distilgpt2.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_ext as tx

MODEL = "distilbert/distilgpt2"
PROMPT = "The old lighthouse keeper opened the door, looked at the sea and said that"
NEW_TOKENS = 48


class CacheWindow(transformers.Cache):
    """Stores the keys and values of positions `start` to `end`, and shows attention all that comes before `end`."""

    def __init__(self, memory: list[tuple[Tensor, Tensor]], start: Any, end: Any) -> None:
        super().__init__(layers=[])
        self.memory, self.start, self.end = memory, start, end

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.memory[layer]
        all_keys[:, :, self.start : self.end] = keys
        all_values[:, :, self.start : self.end] = values
        return all_keys[:, :, : self.end], all_values[:, :, : self.end]


def decode(model: Any, prompt: Tensor, new_tokens: int) -> tuple[Tensor, Tensor]:
    """`prompt` is a vector of tokens. Returns a vector with room for all the tokens, and how many it holds."""
    config, known = model.config, len(prompt) - 1
    limit = len(prompt) + new_tokens
    shape = 1, config.num_attention_heads, limit, config.hidden_size // config.num_attention_heads
    memory = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(config.num_hidden_layers)]

    def logits_after(tokens: Tensor, start: Any) -> Tensor:
        count = len(tokens)
        return model(
            tokens[None],
            cache=CacheWindow(memory, start, start + count),
            position_ids=torch.arange(count)[None] + start,
            # For one token this broadcasts over all the earlier ones.
            attention_mask=torch.ones(1, 1, count, count, dtype=torch.bool).tril(),
        ).logits[0, -1]

    def goes_on(carry: tuple[int, Tensor]) -> Tensor:
        last, tokens = carry
        return (last + 1 < limit) & ((last == known) | (tokens[last] != config.eos_token_id))

    def step(carry: tuple[int, Tensor]) -> tuple[int, Tensor]:
        last, tokens = carry
        tokens[last + 1] = logits_after(tokens[last][None], last).argmax()
        return last + 1, tokens

    if known:
        logits_after(prompt[:-1], 0)  # fills the cache
    last, tokens = tx.while_loop(goes_on, step, (known, torch.cat([prompt, prompt.new_zeros(new_tokens)])))
    return tokens, last + 1


def compile_decoder(model: Any) -> Callable[[Tensor, int], Tensor]:
    compiled = tx.compile(functools.partial(decode, model))

    @torch.no_grad()
    def decoder(prompt: Tensor, new_tokens: int) -> Tensor:
        tokens, length = compiled(prompt, new_tokens)
        return tokens[:length]

    return decoder


def generate(model: Any, prompt: Tensor, new_tokens: int) -> Tensor:
    """The same by transformers."""
    mask, padding = torch.ones_like(prompt)[None], model.config.eos_token_id
    return model.generate(
        prompt[None], attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, pad_token_id=padding
    )[0]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = torch.tensor(tokenizer.encode(PROMPT))
    results = []
    for name, decoder in (("generate", functools.partial(generate, model)), ("while_loop", compile_decoder(model))):
        times = []
        for _ in range(2):
            start = time.perf_counter()
            tokens = decoder(prompt, NEW_TOKENS)
            times.append(time.perf_counter() - start)
        results.append(tokens)
        print(f"{name}: {times[1]:.2f} s, and {times[0]:.2f} s for the first call")
    assert torch.equal(*results)
    print(tokenizer.decode(results[1]))


if __name__ == "__main__":
    main()
