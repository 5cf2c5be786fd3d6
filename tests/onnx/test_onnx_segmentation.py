"""Networks that join feature maps of several scales, exported with open batch, height and width."""

import io
from collections import OrderedDict

import pytest

import tensorkiln as kiln
from graphs import onnxruntime_outputs, random, relative_error

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
nn = torch.nn


def double_conv(channels, filters):
    def layers(channels):
        return nn.Conv2d(channels, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU()

    return nn.Sequential(*layers(channels), *layers(filters))


class UNet(nn.Module):
    """Upsamples in each usual way. With `pads`, sizes need not be multiples of 8."""

    def __init__(self, pads):
        super().__init__()
        widths, self.pads = [8, 16, 32, 64], pads
        self.down = nn.ModuleList(map(double_conv, [3, *widths], widths))
        self.upsample = nn.ModuleList(
            [
                nn.ConvTranspose2d(64, 64, 2, stride=2),
                nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True),
                nn.Upsample(scale_factor=2),
            ]
        )
        self.up = nn.ModuleList(double_conv(3 * width, width) for width in widths[2::-1])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x, skip = upsample(x), skips.pop()
            if self.pads:
                rows, columns = skip.size(2) - x.size(2), skip.size(3) - x.size(3)
                x = nn.functional.pad(x, [0, columns, 0, rows])
            x = block(torch.cat([skip, x], 1))
        return self.head(x)


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        resnet = torchvision.models.resnet18()
        stages = OrderedDict((f"layer{i}", str(i)) for i in range(1, 5))
        with_pyramid = torchvision.models.detection.backbone_utils.BackboneWithFPN
        self.net = with_pyramid(resnet, stages, [64, 128, 256, 512], 32)

    def forward(self, x):
        return tuple(self.net(x).values())


class DeepLab(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(
            weights_backbone=None
        )

    def forward(self, x):
        return self.net(x)["out"]


ANY_SIZES = [(1, 64, 96), (2, 75, 53), (3, 33, 130)]
NETWORKS = {
    "unet": (lambda: UNet(pads=False), [(1, 64, 96), (2, 40, 24), (3, 8, 128)]),
    "padded_unet": (lambda: UNet(pads=True), ANY_SIZES),
    "fpn": (Pyramid, ANY_SIZES),
    "deeplabv3": (DeepLab, ANY_SIZES),
}


def exported(net):
    # Statistics of real activations, without which an untrained network's signal dies away.
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        net.train()(torch.randn(8, 3, 64, 64))
    file, axes = io.BytesIO(), {"x": {0: "batch", 2: "height", 3: "width"}}
    example = (torch.randn(2, 3, 64, 64),)
    torch.onnx.export(net.eval(), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NETWORKS)
def test_one_plan_agrees_with_onnxruntime_at_three_sizes(device, name, tmp_path):
    make, sizes = NETWORKS[name]
    torch.manual_seed(0)
    path = tmp_path / "model.onnx"
    path.write_bytes(exported(make()))
    engine = kiln.load(
        kiln.build(path, device=device, optimization_level=0).to_bytes(), device=device
    )
    for batch, height, width in sizes:
        feed = {"x": random(batch, 3, height, width)}
        outputs = engine.run(feed)
        for output, expected in onnxruntime_outputs(path, feed).items():
            assert relative_error(outputs[output], expected) < 1e-4, (output, height, width)
