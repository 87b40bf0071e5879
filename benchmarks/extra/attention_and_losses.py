"""Focal loss, and softmax, rotary embedding and cross-entropy at sizes beside the yardstick's."""

import torch
import torch.nn.functional as F
from workloads import FP16, Job, case, cross_entropy, forward_backward, randn, rope, softmax


def focal(peer, anchors, classes) -> Job | None:
    if peer == "liger":
        return None
    labels = torch.randint(-2, classes, (anchors,), device="cuda")
    positives = (labels >= 0).sum().float()
    if peer == "apex":
        from apex.contrib.focal_loss.focal_loss import focal_loss

        def fn(x):
            return focal_loss(x, labels, positives, classes, 0.25, 2.0)
    else:

        def fn(x):
            x, positive = x.float(), labels[:, None] == torch.arange(classes, device="cuda")
            entropy = F.binary_cross_entropy_with_logits(x, positive.float(), reduction="none")
            p = x.sigmoid()
            weight = torch.where(positive, 0.25 * (1 - p) ** 2, 0.75 * p**2)
            return (weight * entropy * (labels != -2)[:, None]).sum() / positives

    return forward_backward(peer, fn, randn(anchors, classes, dtype=FP16, grad=True), passes=3)


WORKLOADS = {
    "focal-loss/960000x264": case(focal, 960_000, 264),  # RetinaNet on 8 images of Open Images
    "focal-loss/1920000x91": case(focal, 1_920_000, 91),
    "focal-loss/20000x80": case(focal, 20_000, 80),
    "softmax/causal-8192": case(softmax, 1, 4, 8192, causal=True),
    "softmax/masked-197": case(softmax, 256, 12, 197, causal=False),
    "softmax/masked-128-small": case(softmax, 8, 12, 128, causal=False),
    "cross-entropy/262144x1000": case(cross_entropy, 262144, 1000),
    "cross-entropy/256x1000": case(cross_entropy, 256, 1000),
    "rope/32768x2x40x128": case(rope, 32768, 2, 40, 128),
    "rope/512x2x12x64": case(rope, 512, 2, 12, 64),
}
