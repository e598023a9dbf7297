"""Distillation losses. Pixels where the teacher's output is 0 in every channel are masked out."""

import torch.nn.functional as F
from torch import Tensor


def compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, temperature: float = 2.0
) -> Tensor:
    """Return the mean KL divergence between teacher and student (Hinton et al., 2015).

    Args:
        logits, teacher_logits: (N, K, H, W).
        temperature: divides both logits. The loss is multiplied by its square.
    """
    student = (logits.float() / temperature).log_softmax(1)
    teacher = (teacher_logits.float() / temperature).log_softmax(1)
    divergence = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
    return temperature**2 * (divergence * teacher_logits.any(1)).mean()


def compute_feature_loss(features: Tensor, teacher_features: Tensor) -> Tensor:
    """Return the mean cosine distance between the student's and the teacher's features.

    Args:
        features, teacher_features: (N, C, H, W).
    """
    distance = 1 - F.cosine_similarity(features.float(), teacher_features.float(), 1)
    return (distance * teacher_features.any(1)).mean()
