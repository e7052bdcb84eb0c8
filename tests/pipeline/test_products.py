"""oneDNN gives the plain matmul's result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onecard.pipeline.model import products
from tests.workbench import disturb, gradient, ppo, relative_gap, reward

pytestmark = pytest.mark.skipif(not products.HAS_AVX512, reason="only a CPU with AVX-512 takes this path")


def stored(rows, columns, transposed, offset):
    """As a safetensors file may hold it: at any byte, and in GPT-2 the other way round."""
    numbers = torch.frombuffer(bytearray(4 * rows * columns + offset), dtype=torch.float32, offset=offset)
    numbers.copy_(torch.randn(len(numbers)))
    return numbers.view(columns, rows).T if transposed else numbers.view(rows, columns)


@given(
    st.integers(16, 70), st.integers(363, 420), st.integers(363, 420), st.booleans(), st.booleans(), st.integers(0, 5)
)
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
def test_a_large_product_is_right_in_any_layout(rows, inputs, outputs, x_transposed, transposed, offset):
    torch.manual_seed(0)
    x, matrix = stored(rows, inputs, x_transposed, 0), stored(outputs, inputs, transposed, offset)
    bias = stored(1, outputs, False, offset)[0]
    exact = (x.double() @ matrix.double().T + bias).float()
    assert relative_gap(products.product(x, matrix, bias), exact) < 1e-5
    assert relative_gap(products.add_product(bias.repeat(rows, 1), x, matrix), exact) < 1e-5


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_update_has_the_plain_replies_and_gradient(job, model, monkeypatch, family, folds):
    bench, replies, gradients = job(reward(), ppo(batch_size=16), base=model(family), template="chatml"), [], []
    monkeypatch.setattr(products, "FEWEST_MULTIPLICATIONS", 1)
    for smallest in (1, 2**60):
        monkeypatch.setattr(products, "SMALLEST_MATRIX", smallest)
        stage = bench.stage(folds_adapters=folds)
        disturb(stage.policy)
        replies.append([episode.reply.tolist() for episode in stage.roll_out(stage.prompts(1), 1)])
        gradients.append(gradient(stage, lambda stage=stage: stage.update(1)))
    assert replies[0] == replies[1]
    assert relative_gap(*gradients) < 1e-4
