"""The architecture of distilgpt2, which is GPT-2 with six blocks. Dropout is left out."""

from __future__ import annotations

from torch import Tensor, nn

VOCABULARY = 50257
_POSITIONS, _WIDTH, _HEADS, _BLOCKS = 1024, 768, 12, 6


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(_WIDTH)
        self.inputs = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.output = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, states: Tensor) -> Tensor:
        heads = self.inputs(self.norm(states)).view(*states.shape[:2], 3, _HEADS, -1)
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return attended


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = _Attention()
        self.perceptron = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, 4 * _WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * _WIDTH, _WIDTH),
        )

    def forward(self, states: Tensor) -> Tensor:
        states = states + self.attention(states)
        output: Tensor = states + self.perceptron(states)
        return output


class DistilGpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, _WIDTH)
        self.positions = nn.Embedding(_POSITIONS, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)), nn.LayerNorm(_WIDTH))
        for embedding in (self.tokens, self.positions):
            embedding.weight.data.mul_(0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return nn.functional.linear(self.blocks(states), self.tokens.weight)
