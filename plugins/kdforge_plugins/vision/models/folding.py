"""Makes a frozen network cheaper without changing what it computes."""

from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from kdforge_plugins.vision.models.backbone import Backbone


def fold_batch_norms(backbone: Backbone, watched: Container[nn.Module]) -> None:
    """Merge each batch norm into the convolution that feeds it, unless a loss reads either.

    Tracing modules can't see a convolution's result also being used elsewhere, so the outputs are compared after.
    """
    calls, before = backbone.trace()
    once = {path for path, count in Counter(call.path for call in calls).items() if count == 1}
    usable = [call for call in calls if call.path in once and call.module not in watched]
    made_by = {id(call.result): call for call in usable if type(call.module) is nn.Conv2d}
    replaced: dict[str, nn.Module] = {}
    for call in usable:
        norm: Any = call.module
        conv: Any = made_by.get(id(call.given))
        if conv and conv.path.rpartition(".")[0] != call.path.rpartition(".")[0]:
            continue  # a block's input usually feeds its shortcut too
        if (
            conv
            and conv.path not in replaced
            and type(norm) in (nn.BatchNorm2d, BatchNormAct2d)
            and norm.track_running_stats
        ):
            replaced |= {conv.path: conv.module, call.path: norm}
            backbone.module.set_submodule(conv.path, fuse_conv_bn_eval(conv.module, norm))
            backbone.module.set_submodule(call.path, getattr(norm, "act", nn.Identity().eval()))
    if replaced and not (backbone.trace()[1] - before).norm() <= 1e-3 * before.norm():
        for path, module in replaced.items():
            backbone.module.set_submodule(path, module)


def unfuse_attention(layers: Iterable[Any]) -> None:
    for layer in layers:
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = False
