"""Trains for three steps, and fails in the fourth with a CUDA error."""

import sys

import torch
from torch import nn

(failure,) = sys.argv[1:]
model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 1)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(4):
    optimizer.zero_grad()
    tokens = torch.randint(100, (32,), device="cuda")
    if index == 3 and failure == "device_assert":
        tokens += 100
    if index == 3 and failure == "out_of_memory":
        torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
    loss = model(tokens).square().mean()
    print(loss.item())
    loss.backward()
    optimizer.step()
