import torch

from foveate.models.backbone import Backbone
from foveate.models.device_memory import stack_on_device


def test_stack_on_device_equals_stack(device):
    tensors = [torch.rand(3, 2).half().T for _ in range(4)]
    stack = stack_on_device(tensors, device)
    assert stack.device.type == device.type and torch.equal(stack.cpu(), torch.stack(tensors))


def test_backbone_lowers_its_batch_size_when_out_of_memory():
    backbone, batch_sizes = Backbone("Conv-4"), []
    images = torch.randint(256, (7, 16, 16, 3), dtype=torch.uint8)
    expected = backbone(images, return_saliency=True)

    def limit_memory(_, inputs):
        batch_sizes.append(len(inputs[0]))
        if batch_sizes[-1] > 3:
            raise torch.OutOfMemoryError

    backbone.normalize.register_forward_pre_hook(limit_memory)
    torch.testing.assert_close(backbone(images, return_saliency=True), expected)
    assert backbone(images[:3]).saliency is None
    assert batch_sizes == [7, 4, 2, 2, 2, 1, 2, 1]
