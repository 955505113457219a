"""CGCNN's training step in plain PyTorch, on one batch that is ready, with no padding."""

import sys

import numpy as np
import torch
from timing import peer_settings, step_seconds
from torch import nn
from torch.nn.functional import l1_loss, softplus

WIDTH = 64


class Convolution(nn.Module):
    """A gated sum over each atom's 12 neighbours."""

    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * WIDTH + 41, 2 * WIDTH)
        self.edge_norm, self.atom_norm = nn.BatchNorm1d(2 * WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, v: torch.Tensor, indices: torch.Tensor, bonds: torch.Tensor) -> torch.Tensor:
        z = torch.cat([v[:, None].expand(-1, indices.shape[1], -1), v[indices], bonds], dim=2)
        t = self.edge_norm(self.linear(z).flatten(0, 1)).unflatten(0, indices.shape)
        gate, core = t.chunk(2, dim=2)
        return softplus(v + self.atom_norm((gate.sigmoid() * softplus(core)).sum(dim=1)))


def main() -> None:
    """Prints the seconds of a step of AdamW."""
    batch = {k: torch.from_numpy(x) for k, x in np.load(f"{sys.argv[1]}/batches.npz").items()}
    embedding, convolutions = nn.Linear(92, WIDTH), [Convolution() for _ in range(3)]
    head = nn.Sequential(nn.Softplus(), nn.Linear(WIDTH, 128), nn.Softplus(), nn.Linear(128, 1))
    peer_settings(model := nn.ModuleList([embedding, *convolutions, head]))
    optimizer, counts = torch.optim.AdamW(model.parameters()), batch["num_atoms"][:, None]

    def step(_: int) -> None:
        optimizer.zero_grad()
        v = embedding(batch["atom_features"])
        for convolution in convolutions:
            v = convolution(v, batch["neighbor_indices"], batch["bond_features"])
        pooled = torch.zeros(len(counts), WIDTH).index_add(0, batch["segment_ids"], v) / counts
        l1_loss(head(pooled), batch["targets"]).backward()
        optimizer.step()

    print(step_seconds(step, 60))


if __name__ == "__main__":
    main()
