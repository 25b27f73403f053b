"""Ranks a network's channels, and removes the least useful. torch-pruning knows which layers share them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kdforge import require
from kdforge_plugins.vision.models.image_model import ImageModel

_LEAST_SHARE = 0.1  # of each layer's channels


class Ranking:
    """A channel's worth is the squared change in the outputs that removing it would cause, for each multiply-add saved.

    The change is estimated to first order, from gradients of the outputs under random signs, so it needs no labels.
    """

    def __init__(self, student: ImageModel, batches: Iterable[Any], multiple: int) -> None:
        self._multiple = multiple
        calls, _ = student.backbone.trace()
        work = {
            call.module: call.result.numel() * call.module.weight[0].numel()
            for call in calls
            if isinstance(call.module, nn.Conv2d | nn.Linear)
        }
        groups = _groups(student)
        changes: dict[str, Any] = defaultdict(float)
        signs = torch.Generator().manual_seed(0)
        for inputs in batches:
            with student.training_modules(inputs.device):
                outputs = student.eval()(inputs)
            result = outputs.embedding if outputs.logits is None else outputs.logits - outputs.logits.mean(1, True)
            (result * (2 * torch.randint(2, result.shape, generator=signs) - 1).to(result.device)).sum().backward()
            for path, group in groups.items():
                changes[path] += _change(student, group).square()
            student.zero_grad()
        self._worth = {path: (changes[path] / _saving(group, work)).cpu() for path, group in groups.items()}

    def remove(self, student: ImageModel, share: float) -> None:
        """Remove about this share of all channels from the ranked student, or from a copy of it."""
        threshold = torch.cat(list(self._worth.values())).quantile(share)
        graph = _graph(student)
        for path, worth in self._worth.items():
            wanted = max(int((worth >= threshold).sum()), _LEAST_SHARE * len(worth))
            kept = max(round(wanted / self._multiple), 1) * self._multiple
            if share and kept < len(worth) and wanted < len(worth):
                root, gone = student.net.get_submodule(path), worth.argsort()[: len(worth) - kept].tolist()
                group = graph.get_pruning_group(root, graph.get_pruner_of_module(root).prune_out_channels, gone)
                for link, channels in group:
                    if student.head and link.target.module is _own_classifier(student):
                        graph.get_pruner_of_module(student.head[0]).prune_in_channels(student.head[0], channels)
                    if isinstance(link.target.module, nn.Conv2d) and graph.is_out_channel_pruning_fn(link.handler):
                        _prune_gains(link.target.module, channels)
                group.prune()


def _own_classifier(student: ImageModel) -> nn.Module:
    return student.net.get_submodule(student.classifier_path)


def _graph(student: ImageModel) -> Any:
    spec, weight = student.input_form, next(student.parameters())
    frozen = [parameter for parameter in student.parameters() if not parameter.requires_grad]
    student.eval().requires_grad_(True)  # the graph is read from the gradients' functions
    graph = require("torch_pruning", "prune").DependencyGraph()
    graph.build_dependency(student.net, weight.new_zeros(1, spec.channels, *spec.size), verbose=False)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return graph


def _groups(student: ImageModel) -> dict[str, Any]:
    """By the path of the convolution that leads each. Grouped convolutions tie channels, and are left whole."""
    paths, graph = {module: path for path, module in student.net.named_modules()}, _graph(student)

    def led_by(root: Any, channels: Iterable[int]) -> Any:
        return graph.get_pruning_group(root, graph.get_pruner_of_module(root).prune_out_channels, list(channels))

    def can_lead(module: Any) -> bool:
        """Not if one of its channels takes others of its own along, as where maps are joined to their own copies."""
        if not (isinstance(module, nn.Conv2d) and module.groups == 1):
            return False
        return {at for link, channels in led_by(module, [0]) if link.target.module is module for at in channels} == {0}

    groups = {}
    for group in list(graph.get_all_groups([_own_classifier(student)], (nn.Conv2d,))):
        makers = (link.target.module for link, _ in group if graph.is_out_channel_pruning_fn(link.handler))
        is_tied = any(
            1 < getattr(link.target.module, "groups", 1) < link.target.module.in_channels for link, _ in group
        )
        if not is_tied and (root := next(filter(can_lead, makers), None)):
            is_first = root is group[0].dep.target.module
            groups[paths[root]] = group if is_first else led_by(root, range(root.out_channels))
    return groups


def _prune_gains(convolution: nn.Conv2d, channels: list[int]) -> None:
    """torch-pruning knows only a convolution's weight and bias."""
    kept = [channel for channel in range(convolution.out_channels) if channel not in channels]
    for name, parameter in list(convolution.named_parameters(recurse=False)):
        if name not in ("weight", "bias") and parameter.shape[:1] == (convolution.out_channels,):
            setattr(convolution, name, nn.Parameter(parameter.detach()[kept], parameter.requires_grad))


def _readers(group: Any) -> Iterable[tuple[Any, Any]]:
    for item in group:
        module = item.dep.target.module
        if isinstance(module, nn.Conv2d | nn.Linear) and item.dep.handler.__name__ == "prune_in_channels":
            yield module, item


def _change(student: ImageModel, group: Any) -> Tensor:
    """Removing a channel is zeroing it in every layer that reads it."""
    change = next(student.parameters()).new_zeros(len(group[0].idxs))
    for module, item in _readers(group):
        weight: Any = (student.head[0] if student.head and module is _own_classifier(student) else module).weight
        if weight.grad is not None and getattr(module, "groups", 1) == 1:
            by_channel = (weight.detach() * weight.grad).transpose(0, 1).flatten(1).sum(1)
            change.index_add_(0, torch.tensor(item.root_idxs, device=change.device), by_channel[item.idxs])
    return change


def _saving(group: Any, work: dict[Any, int]) -> float:
    """The multiply-adds that one channel costs."""
    return sum(work.get(link.target.module, 0) for link, _ in group) / len(group[0].idxs)
