"""The demos' model: a small network, trained in a second on scikit-learn's 8x8 handwritten digits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


@dataclass(frozen=True)
class Digits:
    model: torch.nn.Module
    """Gives ten logits for 64 pixels."""
    images: np.ndarray
    """float32 ``[n, 64]``, none of them seen in training."""
    labels: np.ndarray


def train(steps: int = 150) -> Digits:
    pixels, labels = load_digits(return_X_y=True)
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        (pixels / 16).astype(np.float32), labels, test_size=500, random_state=0, stratify=labels
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    inputs, targets = torch.from_numpy(seen), torch.from_numpy(seen_labels).long()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    optimizer.zero_grad()
    return Digits(model.eval(), unseen, unseen_labels)
