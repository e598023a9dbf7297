"""Marking feature maps for visualization."""

from torch import nn


class Probe(nn.Identity):
    """Identity on an (N, C, H, W) tensor, which `afa-d2 predict --attention` draws.

    The panel has the module's name. A single channel is drawn as an attention map in [0, 1], and
    several channels as their magnitude.
    """
