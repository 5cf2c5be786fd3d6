"""Public architectures, small and with seeded weights: all in Kiln, and right at two sizes."""

import pytest
from torch_support import assert_same, compiled, strict, torch  # noqa: F401

TEXT = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
TEXT |= {"num_hidden_layers": 1, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
BLOCKS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}


def images(size, is_fixed=False):
    return lambda n: [torch.randn(n, 3, *[size if is_fixed else size + 32 * (n - 2)] * 2)]


def tokens(n):
    mask = torch.ones(n, 4 * n, dtype=torch.int64)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(1, 99, mask.shape), "attention_mask": mask}


def vision(name, **settings):
    return lambda: pytest.importorskip("torchvision").models.get_model(name, **settings), images(64)


def timm(name, inputs=None, **settings):
    return lambda: pytest.importorskip("timm").create_model(name, **settings), inputs or images(64)


def transformer(family, settings, inputs=tokens, kind="Model"):
    def make():
        library = pytest.importorskip("transformers")
        return getattr(library, family + kind)(getattr(library, f"{family}Config")(**settings))

    return make, inputs


def diffuser(name, inputs, **settings):
    return lambda: getattr(pytest.importorskip("diffusers"), name)(**settings), inputs


MODELS = {
    "bert": transformer("Bert", TEXT),
    "llama": transformer("Llama", DECODER, kind="ForCausalLM"),
    "gpt2": transformer("GPT2", {**TEXT, "use_cache": False}),
    "t5": transformer("T5", {"d_model": 32, "d_ff": 48, "num_layers": 1}, kind="EncoderModel"),
    "vit": timm("vit_tiny_patch16_224", images(64, True), img_size=64, depth=1),
    "convnext": timm("convnext_atto", depths=(1, 1, 1, 1)),
    "swin": timm(
        "swin_tiny_patch4_window7_224", images(56, True), img_size=56, depths=(2,), num_heads=(3,)
    ),
    "unet": diffuser(
        "UNet2DConditionModel",
        lambda n: [torch.randn(n, 4, 4 * n, 4 * n), torch.tensor(9), torch.randn(n, 5, 8)],
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=8,
        attention_head_dim=2,
        **BLOCKS,
    ),
    "resnet": timm("resnet10t"),
    "squeezenet": vision("squeezenet1_1"),
    "distilbert": transformer("DistilBert", {**TEXT, "hidden_dim": 48}),
    "roberta": transformer("Roberta", TEXT),
    "deberta": transformer("DebertaV2", {**TEXT, "relative_attention": True}),
    "clip": transformer("CLIPText", TEXT),
    "qwen3": transformer("Qwen3", DECODER),
    "gemma": transformer("Gemma", DECODER),
    "mixer": timm("mixer_s16_224", images(64, True), img_size=64),
    "efficientnet": timm("test_efficientnet"),
    "nfnet": timm("test_nfnet"),
    "poolformer": timm("poolformer_s12"),
    "mobilenet": vision("mobilenet_v3_small"),
    "resnet18": vision("resnet18"),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "regnet": vision("regnet_y_400mf"),
    "autoencoder": diffuser(
        "AutoencoderKL",
        lambda n: [torch.randn(n, 3, 4 * n, 4 * n)],
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **BLOCKS,
    ),
}
SLICE = "bert", "llama", "vit", "resnet"


@pytest.mark.parametrize(
    "name",
    [name if name in SLICE else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def test_model(name):
    make, inputs = MODELS[name]
    net = make().eval()
    for parameter in net.parameters():
        if parameter.ndim == 1:  # biases of zero and scales of one would hide a dropped term
            parameter += 0.1 * torch.randn_like(parameter)
    fast = compiled(net, fullgraph=True)
    for size in 2, 3:
        given = inputs(size)
        args, kwargs = ((), given) if isinstance(given, dict) else (given, {})
        assert_same(fast(*args, **kwargs), net(*args, **kwargs))
