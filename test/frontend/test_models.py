"""Models of transformers, unmodified. Those with pretrained weights are marked, as they download."""

import collections
import copy
import dataclasses
import functools

import pytest
import torch
import transformers
from oracle import assert_same
from ways import run_stablehlo

import torch_ext as tx
from examples import greedy_decoding


def tensors_in(output):
    """In the order of an exported program's results."""
    if isinstance(output, transformers.EncoderDecoderCache):
        return tensors_in([output.self_attention_cache, output.cross_attention_cache])
    if isinstance(output, transformers.Cache):
        return [x for layer in output.layers for x in (layer.keys, layer.values)]
    if isinstance(output, dict | list | tuple):
        return [x for part in (output.values() if isinstance(output, dict) else output) for x in tensors_in(part)]
    return [output]


def on_device(model, inputs):
    return copy.deepcopy(model).to(tx.device())(**{name: x.to(tx.device()) for name, x in inputs.items()})


def compiled(model, inputs):
    function = tx.compile(model)
    # Nothing of these values may stay in the program, such as that no token is padding.
    function(**{name: torch.ones_like(x) for name, x in inputs.items()})
    return function(**inputs)


def by_dynamo(model, inputs):
    torch.compiler.reset()
    return torch.compile(model, backend="torch_ext", fullgraph=True)(**inputs)


def exported(model, inputs):
    context = tx.lower(lambda *values: model(**dict(zip(inputs, values, strict=True))), *inputs.values())
    return run_stablehlo(context.stablehlo_text(), [x.detach() for x in context.parameter_id_tensor_mapping().values()])


def assert_matches_eager(run, model, inputs):
    expected = model(**inputs)
    actual = run(model, inputs)
    assert run is exported or type(actual) is type(expected)
    assert_same(tensors_in(actual), tensors_in(expected), 1e-4)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
    return actual, expected


def text():
    mask = torch.arange(9) < torch.tensor([[9], [6]])
    return {"input_ids": torch.randint(3, 90, (2, 9)), "attention_mask": mask.long()}


def pictures(size):
    return {"pixel_values": torch.randn(2, 3, size, size)}


PRETRAINED = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, text),
    "sentence-transformers/all-MiniLM-L6-v2": (transformers.AutoModel, text),
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, functools.partial(pictures, 224)),
}


@functools.lru_cache(maxsize=1)
def pretrained(name):
    return PRETRAINED[name][0].from_pretrained(name).eval()


@pytest.mark.downloads
@pytest.mark.parametrize("run", [on_device, compiled, by_dynamo, exported])
@pytest.mark.parametrize("needs_grad", [False, True], ids=["no_grad", "grad"])
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name, needs_grad, run):
    with torch.set_grad_enabled(needs_grad):
        assert_matches_eager(run, pretrained(name), PRETRAINED[name][1]())


@pytest.mark.downloads
def test_the_decoding_example(capsys):
    greedy_decoding.main()
    assert greedy_decoding.PROMPT in capsys.readouterr().out
    assert tx.metrics.counter("fallbacks") == 0
    assert tx.metrics.counter("compiles") == 1


SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TINY = {
    "llama": (SIZES | {"vocab_size": 100, "num_key_value_heads": 1}, text),
    "t5": (
        {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "vocab_size": 100},
        lambda: text() | {"decoder_input_ids": torch.randint(3, 90, (2, 4))},
    ),
    "vit": (SIZES | {"image_size": 8, "patch_size": 4}, functools.partial(pictures, 8)),
}


@pytest.mark.parametrize("kind", TINY)
def test_other_architectures_and_their_gradients(kind):
    settings, make_inputs = TINY[kind]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)).eval()

    def gradients(output):
        found = torch.autograd.grad(output[0].sin().sum(), list(model.parameters()), materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    assert_same(*map(gradients, assert_matches_eager(compiled, model, make_inputs())), 1e-4)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()


def test_decoding_stops_where_generate_does():
    config = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, vocab_size=50, initializer_range=0.5, bos_token_id=0, eos_token_id=0
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([3, 1, 4])
    whole = greedy_decoding.generate(model, prompt, 12)
    assert_same(greedy_decoding.compile_decoder(model)(prompt, 12), whole)
    model.config.eos_token_id = model.generation_config.eos_token_id = int(whole[6])
    shorter = greedy_decoding.generate(model, prompt, 12)
    assert len(shorter) < len(whole)
    assert_same(greedy_decoding.compile_decoder(model)(prompt, 12), shorter)


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    keys: torch.Tensor
    notes: list


class Memory:
    def __init__(self, x, settings):
        self.layers, self.settings, self.itself = [Layer(x + 1, [])], settings, self


def test_an_object_in_a_result_is_new_at_each_call():
    settings = collections.UserDict()
    function = tx.compile(lambda x: (x * 2, Memory(x, settings)))
    first, second = function(torch.zeros(2))[1], function(torch.ones(2))[1]
    first.layers[0].notes.append("seen")
    assert [memory.layers[0].keys.tolist() for memory in (first, second)] == [[1, 1], [2, 2]]
    assert second.layers[0].notes == []
    assert second.itself is second and second.settings is settings
    assert tx.metrics.counter("traces") == 1


def test_code_that_needs_a_value_is_told_that_it_is_compiled():
    def function(x, mask):
        return x if not torch.compiler.is_compiling() and mask.all() else x * mask

    assert tx.compile(function)(torch.ones(2), torch.tensor([True, False])).tolist() == [1, 0]
    assert not torch.compiler.is_compiling()


def test_a_subclass_of_dict_is_left_as_it_is():
    class Factories(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

        def get(self, key):
            return self[key]

    factories = Factories(relu=torch.nn.ReLU)
    assert tx.compile(lambda x: factories["relu"](x))(-torch.ones(1)) == 0
    assert list(dict.values(factories)) == [torch.nn.ReLU]


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_inference_ops_of_torch_nn(norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) > torch.tensor([[4], [2]])

    def function(layer, x, padding, future):
        return (
            layer(x, src_key_padding_mask=padding),
            layer(x, future, padding),
            layer.self_attn(x, x, x, padding),
            layer.self_attn(x, x, x, attn_mask=future, need_weights=False),
        )

    arguments = layer, x, padding, torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected = function(*arguments)
    assert_same(tx.compile(function)(*arguments), expected)
    assert_same(function(*(copy.deepcopy(x).to(tx.device()) for x in arguments)), expected)
    torch.compiler.reset()
    assert_same(torch.compile(function, backend="torch_ext")(*arguments), expected)
    assert tx.metrics.counter("fallbacks") == 0, tx.metrics.report()
