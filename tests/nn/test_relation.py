import pytest
import torch
from relation_reference import compute_reference_relation, create_random_boxes
from torch.testing import assert_close

from foveate.nn import RelationModule

GEOMETRIES = ["pairwise", "additive", "unary", "none"]


def create_random_module(geometry="pairwise", width=32, heads=4, **options):
    """Return a module whose weights are large enough for every term to affect the output."""
    torch.manual_seed(0)
    module = RelationModule(width, heads, geometry=geometry, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def assert_loosely_close(actual, expected):
    assert_close(actual, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("geometry", ["pairwise", "additive", "none"])
@pytest.mark.parametrize("count", [1, 9, 300])
def test_values_equal_reference_formulas(geometry, count):
    module, boxes = create_random_module(geometry, key_width=6), create_random_boxes(count)
    features = torch.randn(count, 32)
    assert_loosely_close(
        module(features, boxes), compute_reference_relation(module, features, boxes)
    )


def test_gradients_equal_reference_formulas():
    module, boxes = create_random_module(), create_random_boxes(12).requires_grad_()
    features, weights = torch.randn(12, 32, requires_grad=True), torch.randn(12, 32)
    inputs = [features, boxes, *module.parameters()]
    gradients = torch.autograd.grad((module(features, boxes) * weights).sum(), inputs)
    reference_gradients = torch.autograd.grad(
        (compute_reference_relation(module, features, boxes) * weights).sum(), inputs
    )
    for actual, expected in zip(gradients, reference_gradients, strict=True):
        assert (actual - expected).norm() <= 0.01 * expected.norm() + 1e-4
    assert gradients[-1].abs().sum() > 0


def test_published_size_has_published_parameter_count():
    assert sum(p.numel() for p in RelationModule(1024).parameters()) == 3_149_840


def test_masked_keys_get_no_attention():
    module, boxes, features = create_random_module(), create_random_boxes(10), torch.randn(10, 32)
    senders = torch.arange(10) < 6
    assert_loosely_close(
        module(features, boxes, senders),
        compute_reference_relation(module, features, boxes, senders),
    )
    weights = module.attention(features[None], boxes[None], senders[None])
    assert not weights[..., 6:].any()
    assert_loosely_close(weights.sum(-1), torch.ones(1, 4, 10))


@pytest.mark.parametrize(("shift", "scale"), [(40.0, 1.0), (0.0, 4.0), (-300.0, 1 / 512)])
def test_output_is_invariant_to_translation_and_scale(shift, scale):
    module, boxes, features = (
        create_random_module(),
        create_random_boxes(20).round(),
        torch.randn(20, 32),
    )
    assert_loosely_close(module(features, (boxes + shift) * scale), module(features, boxes))


def test_every_geometry_but_none_depends_on_boxes():
    features, boxes1, boxes2 = (
        torch.randn(8, 32),
        create_random_boxes(8),
        create_random_boxes(8, seed=1),
    )
    ignores_boxes = [
        torch.equal(m(features, boxes1), m(features, boxes2))
        for m in map(create_random_module, GEOMETRIES)
    ]
    assert ignores_boxes == [False, False, False, True]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_output_is_permutation_equivariant(geometry):
    module, boxes, features = (
        create_random_module(geometry),
        create_random_boxes(20),
        torch.randn(20, 32),
    )
    order = torch.randperm(20)
    assert_loosely_close(module(features[order], boxes[order]), module(features, boxes)[order])


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_batch_with_nan_padding_equals_single_images(geometry):
    module, counts = create_random_module(geometry), [7, 3, 0]
    features, boxes = torch.randn(3, 7, 32), create_random_boxes(21).view(3, 7, 4)
    senders = torch.arange(7) < torch.tensor(counts)[:, None]
    features[~senders], boxes[~senders] = torch.nan, torch.nan
    batch = module(features, boxes, senders)
    for index, count in enumerate(counts):
        assert_loosely_close(
            batch[index, :count], module(features[index, :count], boxes[index, :count])
        )


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize(
    "boxes", [[], [[1, 2, 3, 4]], [[1, 2, 3, 4]] * 3, [[5, 5, 5, 5], [5, 5, 5, 9], [0, 0, 0, 0]]]
)
@pytest.mark.parametrize("has_keys", [True, False])
def test_degenerate_sets_give_finite_values_and_gradients(geometry, boxes, has_keys):
    module, features = (
        create_random_module(geometry),
        torch.randn(len(boxes), 32, requires_grad=True),
    )
    senders = torch.full((len(boxes),), has_keys)
    output = module(features, torch.tensor(boxes).reshape(-1, 4), senders)
    output.sum().backward()
    assert output.shape == features.shape
    gradients = [p.grad for p in (features, *module.parameters()) if p.grad is not None]
    assert all(values.isfinite().all() for values in (output, *gradients))


def test_geometry_keeps_precision_under_autocast():
    module, boxes, features = create_random_module(), create_random_boxes(30), torch.randn(30, 32)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_output = module(features, boxes)
    assert_close(autocast_output.float(), module(features, boxes), atol=0.1, rtol=0.05)


def test_pair_feature_can_select_the_key():
    module = create_random_module("none", pair_features=1)
    torch.nn.init.ones_(module.pair_projection.weight)
    next_key = torch.eye(5).roll(1, 1)
    weights = module.attention(
        torch.zeros(1, 5, 32), create_random_boxes(5)[None], pairs=next_key[None, :, None]
    )
    assert_loosely_close(weights[0, 0], next_key)


def test_onednn_projections_equal_reference_in_values_and_gradients():
    torch.manual_seed(0)
    module, boxes = RelationModule(512), create_random_boxes(150)
    module.pairwise.linear.bias.data += 1
    features = torch.randn(150, 512, requires_grad=True)
    outputs = module(features, boxes), compute_reference_relation(module, features, boxes)
    assert_close(*outputs, atol=1e-4, rtol=1e-4)
    inputs = features, module.query.weight, module.value.weight
    assert_close(*(torch.autograd.grad(x.square().mean(), inputs) for x in outputs))


def test_attention_accepts_unbatched_input_and_integer_mask():
    module, features, boxes = RelationModule(32, 4), torch.randn(5, 32), create_random_boxes(5)
    weights = module.attention(features, boxes, torch.tensor([1, 1, 1, 0, 0]))
    assert_close(weights[..., :3].sum(-1), torch.ones(4, 5))


def test_checkpointing_saves_fewer_activations_and_gives_same_gradients(monkeypatch):
    torch.manual_seed(0)
    module, features, boxes = RelationModule(16, 2), torch.randn(300, 16), create_random_boxes(300)

    def measure_backward_pass():
        saved_sizes = []
        hooks = (lambda x: (saved_sizes.append(x.numel()), x)[1]), lambda x: x
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            loss = module(features, boxes).square().sum()
        return sum(saved_sizes), torch.autograd.grad(loss, [*module.parameters()])

    baseline = measure_backward_pass()
    monkeypatch.setattr("foveate.nn.relation._MAX_PAIRS_WITHOUT_CHECKPOINTING", 1000)
    checkpointed = measure_backward_pass()
    assert checkpointed[0] < baseline[0] / 20
    assert_close(checkpointed[1], baseline[1])


@pytest.mark.parametrize(
    ("name", "value"), [("heads", 5), ("geometry", "polar"), ("geometry_width", 12)]
)
def test_invalid_argument_is_named_in_error(name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        RelationModule(32, **{name: value})
