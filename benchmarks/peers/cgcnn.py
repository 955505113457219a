"""CGCNN's training step in plain PyTorch, on one batch that is ready, with no padding."""

import driving
import torch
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


class Model(nn.Module):
    """Maps a batch to its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(92, WIDTH)
        self.convolutions = nn.ModuleList(Convolution() for _ in range(3))
        hidden = nn.Linear(WIDTH, 128)
        self.head = nn.Sequential(nn.Softplus(), hidden, nn.Softplus(), nn.Linear(128, 1))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        v = self.embedding(batch["atom_features"])
        for convolution in self.convolutions:
            v = convolution(v, batch["neighbor_indices"], batch["bond_features"])
        counts = batch["num_atoms"][:, None]
        pooled = v.new_zeros(len(counts), WIDTH).index_add(0, batch["segment_ids"], v) / counts
        return l1_loss(self.head(pooled), batch["targets"])


def main() -> None:
    """Prints the seconds of a step of AdamW."""
    batch = driving.batches()
    model = Model().to(driving.DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=driving.ON_GPU)
    driving.time_steps(model, optimizer, lambda number: [batch], 60)


if __name__ == "__main__":
    main()
