"""Transformer-XL's training step in plain PyTorch, with the recipe's sizes, memory and dropout."""

import itertools
from typing import Any

import driving
import torch
from timing import peer_settings
from torch import nn
from torch.nn.functional import cross_entropy, dropout, linear, pad, relu


class Block(nn.Module):
    """Relative attention over the memory and the segment, then a feed-forward layer."""

    def __init__(self, dim: int, heads: int, hidden: int, rate: float) -> None:
        super().__init__()
        self.heads, self.rate = heads, rate
        self.q, self.r, self.o = (nn.Linear(dim, dim, bias=False) for _ in range(3))
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.expand, self.contract = nn.Linear(dim, hidden), nn.Linear(hidden, dim)
        self.first_norm, self.second_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)

    def forward(self, h: Any, memory: Any, codes: Any, u: Any, v: Any, hidden: Any) -> Any:
        def heads(x: Any) -> Any:
            return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)

        keys, values = map(heads, self.kv(torch.cat([memory, h], 1)).chunk(2, -1))
        queries = heads(self.q(h))
        by_distance = (queries + v) @ heads(self.r(codes)).mT
        by_key = pad(by_distance, (1, 0)).flatten(2)[..., h.shape[1] :].view_as(by_distance)
        scores = ((queries + u) @ keys.mT + by_key) * queries.shape[-1] ** -0.5
        mixed = scores.masked_fill(hidden, -1e9).softmax(-1) @ values
        h = self.first_norm(h + dropout(self.o(mixed.transpose(1, 2).flatten(2)), self.rate))
        change = self.contract(dropout(relu(self.expand(h)), self.rate))
        return self.second_norm(h + dropout(change, self.rate))


class Model(nn.Module):
    """The blocks, between an embedding and the adaptive softmax that is tied to it."""

    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        dim, heads, words = sizes["emb_dim"], sizes["num_heads"], sizes["vocab_size"]
        self.bounds = [*(cutoff for cutoff in sizes["cutoffs"] if cutoff < words), words]
        shapes = (words, dim), (words,), (len(self.bounds) - 1, dim), (len(self.bounds) - 1,)
        self.table, self.bias, self.clusters, self.cluster_bias, self.u, self.v = (
            nn.Parameter(0.02 * torch.randn(shape))
            for shape in (*shapes, *[(heads, 1, dim // heads)] * 2)
        )
        self.blocks = nn.ModuleList(
            Block(dim, heads, sizes["dense_dim"], sizes["dropout_prob"])
            for _ in range(sizes["num_layers"])
        )
        length, memory = sizes["sequence_length"], sizes["memory_length"]
        distances = torch.arange(memory + length).flip(0)[:, None]
        angles = distances * 10_000 ** (-torch.arange(0, dim, 2) / dim)
        self.codes = torch.cat([angles.sin(), angles.cos()], 1)
        self.hidden = torch.ones(length, memory + length, dtype=torch.bool).triu(memory + 1)
        self.memories = [torch.zeros(sizes["batch_size"], memory, dim) for _ in self.blocks]

    def forward(self, tokens: Any, labels: Any) -> Any:
        h = nn.functional.embedding(tokens, self.table) * self.table.shape[1] ** 0.5
        for index, (block, memory) in enumerate(zip(self.blocks, self.memories, strict=True)):
            self.memories[index] = torch.cat([memory, h.detach()], 1)[:, h.shape[1] :]
            h = block(h, memory, self.codes, self.u, self.v, self.hidden)
        h, labels, size = h.flatten(0, 1), labels.flatten(), self.bounds[0]
        total, in_head = 0, labels.clone()
        for index, (start, stop) in enumerate(itertools.pairwise(self.bounds)):
            (rows,) = torch.where((labels >= start) & (labels < stop))
            logits = linear(h[rows], self.table[start:stop], self.bias[start:stop])
            total += cross_entropy(logits, labels[rows] - start, reduction="sum")
            in_head[rows] = size + index
        table = torch.cat([self.table[:size], self.clusters])
        logits = linear(h, table, torch.cat([self.bias[:size], self.cluster_bias]))
        return (total + cross_entropy(logits, in_head, reduction="sum")) / len(labels)


def main() -> None:
    """Prints the seconds of a step of AdamW, with clipping."""
    sizes = {key.removeprefix("model."): value for key, value in peer_settings().items()}
    with torch.device(driving.DEVICE):
        model = Model(sizes)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = list(zip(*driving.batches().values(), strict=True))
    driving.time_steps(model, optimizer, lambda n: steps[n % len(steps)], len(steps) - 3, 1.0)


if __name__ == "__main__":
    main()
