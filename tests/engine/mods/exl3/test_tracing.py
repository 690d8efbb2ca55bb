"""Whatever a model's loader does with an offered matrix, the right weights arrive."""

import pytest
import torch

from sparkserve_mods.exl3.pieces import Matrix, joined_weight
from sparkserve_mods.exl3.tracing import Collector, Tracer
from tests.support.exl3_layers import random_matrix

CPU = torch.device("cpu")
FIRST, SECOND = (random_matrix(256, 256, rate, "mcg", torch.Generator().manual_seed(rate)) for rate in (2, 5))


def load(loader, outputs=256, inputs=256):
    tracer, collector = Tracer(CPU, torch.float32), Collector("layer", outputs, inputs, CPU, torch.float32)
    weight = collector.placeholder()
    with tracer:
        loader(weight, tracer.offer("first", FIRST), tracer.offer("second", SECOND))
    return collector.in_order()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("change", "stays_packed"),
    [
        (lambda a, b: a.contiguous().to(a.dtype).detach(), True),
        (lambda a, b: a.chunk(2)[1].narrow(1, 60, 100), True),
        (lambda a, b: a[None].unbind()[0].T.T[3:200], True),
        (lambda a, b: torch.cat([a, b])[100:400], True),
        (lambda a, b: torch.cat([a[:5], b]), False),
        (lambda a, b: torch.cat([a, b], 1), False),
        (lambda a, b: a.T, False),
        (lambda a, b: a[::2], False),
        (lambda a, b: a[:, :128].contiguous(), False),
        (lambda a, b: a.view(2, 128, 256).transpose(0, 1).reshape(256, 256), False),
        (lambda a, b: a.mul_(2)[:100], False),
        (lambda a, b: a.double(), False),
    ],
)
def test_slices_stay_packed_and_anything_else_is_decoded(change, stays_packed, inference):
    expected = change(FIRST.weight(), SECOND.weight()).float()
    with torch.inference_mode(inference):
        pieces = load(lambda weight, *offered: weight.copy_(change(*offered)), *expected.shape)
    assert {isinstance(piece, Matrix) for piece in pieces} == {stays_packed}
    torch.testing.assert_close(joined_weight(pieces), expected)


def test_unquantized_and_cleared_rows_lie_beside_packed_ones():
    def loader(weight, first, _):
        weight[259:].zero_()
        weight[256:259].copy_(torch.ones(3, 256))
        weight[:256].copy_(first)

    packed, plain = load(loader, 260)
    assert torch.equal(packed.weight(), FIRST.weight())
    assert plain.sum(1).tolist() == [256, 256, 256, 0]


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda weight, a, b: weight[:200].copy_(a[:200]), "no tensor was loaded into outputs 200 to 255"),
        (lambda weight, a, b: (weight.copy_(a), weight[128:].copy_(b[128:])), "two tensors .* output 128"),
        (lambda weight, a, b: weight.copy_(a).mul_(2), "applies aten.mul_.* to layer"),
        (lambda weight, a, b: weight[:, :128].copy_(a[:, :128]), "applies aten.copy_.* to layer"),
        (lambda weight, a, b: a.copy_(weight), "reads layer"),
        (lambda weight, a, b: weight.copy_(a[0]), r"\[256\] weights do not fill \[256, 256\]"),
    ],
)
def test_what_cannot_be_followed_is_refused(loader, message):
    with pytest.raises(ValueError, match=message):
        load(loader)
