"""Tiny networks, as a user would write them for `use = "custom"`."""

import torch
from torch import nn


def plain(num_classes, width=8, norm=False, dropout=0.0):
    layers, given = [], 3
    for channels in (width, width, 2 * width, 2 * width):
        layers += [nn.Conv2d(given, channels, 3, 2, 1), nn.BatchNorm2d(channels) if norm else nn.Identity(), nn.GELU()]
        nn.init.kaiming_normal_(layers[-3].weight)
        given = channels
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(given, num_classes)
    )


def wide(num_classes):
    return plain(num_classes, width=12)


def noisy(num_classes):
    net = plain(num_classes, norm=True, dropout=0.2)
    net.insert(3, nn.Dropout(0.2))
    return net


def blind(num_classes):
    """Its last stage has lost what the earlier ones saw."""
    net = plain(num_classes)
    nn.init.zeros_(net[9].weight)
    return net


def backbone():
    return plain(1)[:12]


class Tutorial(nn.Module):
    """Flattens with `view`, fixes its class count, and ends in a softmax."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.fc = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 6, 3, 2, 1), nn.Linear(6 * 8 * 8, 10)

    def forward(self, x):
        x = torch.relu_(self.conv2(torch.relu_(self.conv1(x))))
        return self.fc(x.view(len(x), -1)).log_softmax(1)


def enlarger(scale):
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3 * scale**2, 1), nn.PixelShuffle(scale))


def doubler():
    return enlarger(2)


def flat(num_classes):
    """Quick to learn small images by heart."""
    return nn.Sequential(nn.Conv2d(3, 64, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, num_classes))
