"""Turns the tensors of MONAI's 3D DiffusionModelUNet into those of our DiffusionUNet."""

import itertools
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from stillvox_models.checkpoint import Checkpoint
from stillvox_models.diffusion_unet import DiffusionUNetSpec, LevelSpec, parameter_shapes

LANDMARK = "conv_in.conv.weight"


@dataclass(frozen=True)
class MonaiSettings:
    """The arguments of MONAI's constructor that leave no trace in a checkpoint, and a class."""

    norm_num_groups: int
    num_head_channels: list[int]
    norm_eps: float
    include_fc: bool
    class_label: int | None


def _count(checkpoint: Checkpoint, start: str) -> int:
    """The length of a list of modules. An empty one counts as one that has lost its tensors."""
    return next(n for n in itertools.count(1) if not checkpoint.has(f"{start}.{n}."))


def _heads(channels: int, head_channels: int) -> int:
    if head_channels < 1 or channels % head_channels:
        raise ValueError(f"--num-head-channels {head_channels} does not divide {channels} channels")
    return channels // head_channels


def _read_spec(checkpoint: Checkpoint, settings: MonaiSettings) -> DiffusionUNetSpec:
    if checkpoint.has("middle_block.attention.transformer_blocks."):
        raise ValueError(
            "it has cross-attention (with_conditioning=True), and a job carries no context; "
            "wrap it with a fixed context, and import that as TorchScript"
        )
    if checkpoint.has("middle_block.attention.to_q."):
        raise ValueError(
            "it has the tensor names of MONAI Generative, which never applies proj_attn; load it "
            "with load_old_state_dict into a DiffusionModelUNet with include_fc=False, save that "
            "network, and import it with --no-include-fc"
        )
    count = _count(checkpoint, "down_blocks")
    sizes = settings.num_head_channels * (count if len(settings.num_head_channels) == 1 else 1)
    if len(sizes) != count:
        raise ValueError(f"it has {count} levels, but --num-head-channels has {len(sizes)} values")
    levels: list[LevelSpec] = []
    for index, size in enumerate(sizes):
        block = f"down_blocks.{index}"
        channels = checkpoint.convolution(f"{block}.resnets.0.conv1.conv.weight")[1]
        if channels % settings.norm_num_groups:
            raise ValueError(
                f"--norm-num-groups {settings.norm_num_groups} does not divide {channels} channels"
            )
        heads = _heads(channels, size) if checkpoint.has(f"{block}.attentions.") else 0
        blocks = _count(checkpoint, f"{block}.resnets")
        levels.append({"channels": channels, "blocks": blocks, "heads": heads})
    has_blocks = checkpoint.has("down_blocks.0.downsampler.conv1.")
    return {
        "levels": levels,
        "middle": {"heads": _heads(levels[-1]["channels"], sizes[-1])},
        "groups": settings.norm_num_groups,
        "epsilon": settings.norm_eps,
        "embedding": 4 * levels[0]["channels"],
        "conditioning": "add",
        "resampling": "block" if has_blocks else "convolution",
    }


_LAYER_NAMES = {
    r"^embed1$": "time_embed.0",
    r"^embed2$": "time_embed.2",
    r"^stem$": "conv_in.conv",
    r"^head_norm$": "out.0",
    r"^head$": "out.2.conv",
    r"^middle\.0\.attention": "middle_block.attention",
    r"^middle\.0": "middle_block.resnet_1",
    r"^middle\.1": "middle_block.resnet_2",
    r"\.(?:en|de)coder\.(\d+)\.attention": r".attentions.\1",
    r"\.(?:en|de)coder\.": ".resnets.",
    r"\.down$": ".downsampler.op.conv",
    r"\.up$": ".upsampler.postconv.conv",
    r"\.(down|up)\.": r".\1sampler.",
    r"\.(conv[12])$": r".\1.conv",
    r"\.modulation$": ".time_emb_proj",
    r"\.skip$": ".skip_connection.conv",
    r"\.qkv$": ".attn.qkv",
    r"\.out$": ".attn.out_proj",
}


def _monai_layer(layer: str, levels: int) -> str:
    if match := re.fullmatch(r"levels\.(\d+)\.((\w+).*)", layer):
        # MONAI numbers the way up from the coarsest level.
        is_up = match[3] in ("decoder", "up")
        block = f"up_blocks.{levels - 1 - int(match[1])}" if is_up else f"down_blocks.{match[1]}"
        layer = f"{block}.{match[2]}"
    for pattern, replacement in _LAYER_NAMES.items():
        layer = re.sub(pattern, replacement, layer)
    return layer


def _take(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], spec: DiffusionUNetSpec, fc: bool
) -> Tensor:
    layer, kind = name.rsplit(".", 1)
    source = f"{_monai_layer(layer, len(spec['levels']))}.{kind}"
    if name == "embed1.weight":
        # An odd width pads the sinusoids with a zero.
        width = spec["levels"][0]["channels"]
        return checkpoint.take(source, (shape[0], width))[:, : shape[1]]
    if name.endswith(".skip.weight"):
        return checkpoint.take(source, (*shape, 1, 1, 1)).flatten(1)
    if layer.endswith(".qkv") and not checkpoint.has(source):
        third = (shape[0] // 3, *shape[1:])
        return torch.cat([checkpoint.take(source.replace("qkv", f"to_{x}"), third) for x in "qkv"])
    if layer.endswith(".out") and not fc:
        if checkpoint.has(source):
            checkpoint.take(source, shape)
        return torch.eye(shape[0]) if kind == "weight" else torch.zeros(shape)
    return checkpoint.take(source, shape)


def _class_embedding(checkpoint: Checkpoint, label: int | None, width: int) -> Tensor:
    name = "class_embedding.weight"
    if label is None and not checkpoint.has(name):
        return torch.zeros(width)
    classes = (*checkpoint.shape(name), 0)[0]
    if label is None or not 0 <= label < classes:
        raise ValueError(f"it has {classes} classes; give --class-label from 0 to {classes - 1}")
    return checkpoint.take(name, (classes, width))[label]


def convert(
    checkpoint: Checkpoint, settings: MonaiSettings
) -> tuple[DiffusionUNetSpec, dict[str, Tensor]]:
    """The architecture and state dict of a DiffusionUNet that computes the same."""
    inputs = checkpoint.convolution(LANDMARK)[0]
    outputs = checkpoint.convolution("out.2.conv.weight")[1]
    spec = _read_spec(checkpoint, settings)
    if settings.include_fc and not checkpoint.has("middle_block.attention.attn.out_proj."):
        raise ValueError(
            "tensor middle_block.attention.attn.out_proj.weight is missing; "
            "if the network has include_fc=False, give --no-include-fc"
        )
    state = {
        name: _take(checkpoint, name, shape, spec, settings.include_fc)
        for name, shape in parameter_shapes(spec, inputs, outputs).items()
    }
    state["embed2.bias"] += _class_embedding(checkpoint, settings.class_label, spec["embedding"])
    checkpoint.check_all_taken()
    return spec, state
