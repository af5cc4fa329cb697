import torch.nn.functional as TF


def reference_logits(weights, x):
    """ResNet-18 in PyTorch's functions."""

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = (weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return TF.batch_norm(TF.conv2d(x, kernel, None, stride, int(kernel.shape[-1]) // 2), *parts)

    x = TF.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in (f"layer{stage}.{block}." for stage in range(1, 5) for block in range(2)):
        halves = f"{at}downsample.0.weight" in weights
        inner = layer(x, f"{at}conv1", f"{at}bn1", 1 + halves).relu()
        skipped = layer(x, f"{at}downsample.0", f"{at}downsample.1", 2) if halves else x
        x = (layer(inner, f"{at}conv2", f"{at}bn2") + skipped).relu()
    return TF.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
