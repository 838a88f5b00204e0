"""The operations' options that no family uses yet, against the transformers code of models that have them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import Glm4MoeConfig
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as gemma2_attention
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as gpt_oss_attention

from draftwood.backends import choose_backend
from draftwood.backends.base import AttentionSpec, Router
from draftwood.cache.specs import KVSpec
from draftwood.core.batch import ForwardBatch

ROWS, HEADS, KV_HEADS, KEY_DIM = 45, 6, 2, 40


@pytest.fixture
def ops_backend(backend):
    torch.manual_seed(0)
    return choose_backend("cpu", "float32", "float32")


@pytest.mark.parametrize("value_dim", [10, KEY_DIM, 70])
@pytest.mark.parametrize("option", ["sinks", "softcap"])
def test_attention_gives_transformers_result_also_in_a_tree(option, value_dim, ops_backend, backend):
    inputs = [
        torch.randn(1, *shape)
        for shape in ((HEADS, ROWS, KEY_DIM), (KV_HEADS, ROWS, KEY_DIM), (KV_HEADS, ROWS, value_dim))
    ]
    module = SimpleNamespace(num_key_value_groups=HEADS // KV_HEADS, sinks=3 * torch.randn(HEADS), training=False)
    mask = torch.full((ROWS, ROWS), -torch.inf).triu(1)[None, None]
    if option == "sinks":
        own, expected = ops_backend.constant(module.sinks.numpy()), gpt_oss_attention(module, *inputs, mask, 0.3)
    else:
        own, expected = 1.5, gemma2_attention(module, *inputs, mask, scaling=0.3, softcap=1.5)
    spec = AttentionSpec(0.3, output_width=HEADS * value_dim, **{option: own})
    rows = [each[0].transpose(0, 1).flatten(1).numpy() for each in inputs]

    def network(ops, queries, keys, values):
        ops.store(keys, values, 0)
        return [ops.attend(queries, 0, spec)]

    program = ops_backend.compile(network, [each.shape[1] for each in rows])
    cache = ops_backend.cache([KVSpec(KV_HEADS, KEY_DIM, value_dim=value_dim)], 4)

    def run(sequence, picked, parents=()):
        sequence.reserve(sequence.length + len(picked))
        batch = ForwardBatch([sequence.slice([0] * len(picked), parents=parents)])
        return ops_backend.to_host(
            program(*(ops_backend.from_host(each[picked]) for each in rows), batch=batch, cache=cache)[0]
        )

    whole, stepped = run(cache.new_sequence(), list(range(ROWS))), cache.new_sequence()
    assert whole == pytest.approx(expected[0][0].flatten(1).numpy(), abs=1e-4)
    run(stepped, list(range(40)))
    stepped.commit(range(40))
    tree = run(stepped, [40, 7, 41, 42], parents=[-1, 0, 0, 2])
    stepped.commit([0, 2, 3])  # which moves keys and values
    found = np.concatenate([tree[[0, 2, 3]], run(stepped, [43, 44])])
    assert found == pytest.approx(whole[40:], rel=0, abs=1e-5 if backend == "pytorch" else 0)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_sigmoid_router_with_a_bias_gives_transformers_weights(normalize, ops_backend):
    sizes = {"hidden_size": 9, "n_routed_experts": 11, "num_experts_per_tok": 3}
    theirs = Glm4MoeTopkRouter(Glm4MoeConfig(**sizes, norm_topk_prob=normalize, routed_scaling_factor=2.5))
    theirs.weight.data, theirs.e_score_correction_bias = torch.randn(11, 9), torch.randn(11)
    with torch.no_grad():
        logits, weights, ids = theirs(torch.randn(20, 9))
    scales, bias = map(ops_backend.constant, (np.full(11, 2.5), theirs.e_score_correction_bias.numpy()))
    program = ops_backend.compile(lambda ops, x: ops.route(x, Router(3, normalize, scales, True, bias)), [11])
    found = map(ops_backend.to_host, program(ops_backend.from_host(logits.numpy())))
    for our_ids, our_weights, *expected in zip(*found, ids.tolist(), weights.tolist(), strict=True):
        assert dict(zip(our_ids.tolist(), our_weights, strict=True)) == pytest.approx(
            dict(zip(*expected, strict=True)), abs=1e-5
        )
