"""Pretrained models, which are downloaded: their forward passes beside Inductor's, and decoding beside `generate`."""

import functools

import torch

import torch_ext as tx
from benchmarks.timing import Run, median_seconds, print_table, seconds

_TOKENS = 128
_MODELS = {"sentence-transformers/all-MiniLM-L6-v2": "AutoModel", "distilbert/distilgpt2": "AutoModelForCausalLM"}


def _load(name: str) -> torch.nn.Module:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    return getattr(transformers, _MODELS[name]).from_pretrained(name).eval()


@torch.no_grad()
def forward_passes(with_inductor: bool, rounds: int) -> None:
    speeds, first_calls = [], []
    for name in _MODELS:
        model, tokens = _load(name), torch.randint(1000, 20_000, (1, _TOKENS))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        torch.compiler.reset()
        forms = {"eager": model, "ours": tx.compile(model), "dynamo": torch.compile(model, backend="torch_ext")}
        if with_inductor:
            forms["inductor"] = torch.compile(model)
        runs: dict[str, Run] = {key: functools.partial(form, **inputs) for key, form in forms.items()}
        first = {key: seconds(run) for key, run in runs.items() if key != "dynamo"}
        expected = runs["eager"]()[0]
        for run in runs.values():
            torch.testing.assert_close(run()[0], expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
        times = {key: 1e3 * time for key, time in median_seconds(runs, rounds).items()}
        short = name.partition("/")[2]
        ratios = [row["inductor"] / row["ours"] if with_inductor else None for row in (times, first)]
        speeds.append([short, times["eager"], times.get("inductor"), times["ours"], times["dynamo"], ratios[0]])
        first_calls.append([short, first.get("inductor"), first["ours"], ratios[1]])
    print_table(
        f"A forward pass of 1 x {_TOKENS} tokens, in ms.",
        ["model", "eager", "Inductor", "tx.compile", 'backend="torch_ext"', "Inductor / tx.compile"],
        speeds,
    )
    print_table("Its first call, in s.", ["model", "Inductor", "tx.compile", "Inductor / tx.compile"], first_calls)


def decoding(rounds: int) -> None:
    from examples import greedy_decoding

    model, rows = _load(greedy_decoding.MODEL), []
    decoder = greedy_decoding.compile_decoder(model)
    for known, new in ((16, 8), (16, 64), (256, 64)):
        prompt = torch.randint(1000, 20_000, (known,), generator=torch.Generator().manual_seed(0))
        runs = {
            "generate": functools.partial(greedy_decoding.generate, model, prompt, new),
            "ours": functools.partial(decoder, prompt, new),
        }
        first = seconds(runs["ours"])
        torch.testing.assert_close(runs["ours"](), runs["generate"]())
        times = median_seconds(runs, rounds)
        milliseconds = [1e3 * times[key] for key in runs]
        rows.append([str(known), str(new), *milliseconds, times["generate"] / times["ours"], first])
    print_table(
        "Greedy decoding with distilgpt2. Both give the same tokens.",
        ["prompt", "new tokens", "generate, ms", "while_loop, ms", "speed-up", "our first call, s"],
        rows,
    )
