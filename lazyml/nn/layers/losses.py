"""Losses as layers. Each is called with an input and a target."""

from __future__ import annotations

from lazyml.nn import functional as F
from lazyml.nn.layers.stateless import FunctionLayer


class CrossEntropyLoss(FunctionLayer, function=F.cross_entropy): ...


class NLLLoss(FunctionLayer, function=F.nll_loss): ...


class MSELoss(FunctionLayer, function=F.mse_loss): ...


class L1Loss(FunctionLayer, function=F.l1_loss): ...


class HuberLoss(FunctionLayer, function=F.huber_loss): ...


class SmoothL1Loss(FunctionLayer, function=F.smooth_l1_loss): ...


class BCELoss(FunctionLayer, function=F.binary_cross_entropy): ...


class BCEWithLogitsLoss(FunctionLayer, function=F.binary_cross_entropy_with_logits): ...


class KLDivLoss(FunctionLayer, function=F.kl_div): ...
