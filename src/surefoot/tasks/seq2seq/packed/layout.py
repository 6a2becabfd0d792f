"""Where the tokens of a packed batch belong."""

import torch
from torch import Tensor


class Layout:
    """Converts between [examples, longest, ...] and [tokens, ...]."""

    def __init__(self, real: Tensor) -> None:
        """real: [examples, longest], false at the padding on the right."""
        self.real = real
        self.examples, self.longest = real.shape
        self.example, self.position = real.nonzero(as_tuple=True)
        self._slots = self.example * self.longest + self.position
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._slots)

    def pad(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self.real.numel(), *packed.shape[1:])
        return zeros.index_copy_(0, self._slots, packed).unflatten(0, self.real.shape)  # type: ignore[no-any-return]

    def by_head(self, packed: Tensor) -> Tensor:
        """Copy [tokens, heads, size] to [examples, heads, longest, size].

        The padding repeats the example's last token.
        """
        _, heads, size = packed.shape
        rows = packed.reshape(-1, size).index_select(0, self._order(heads)[0])
        return rows.view(self.examples, heads, self.longest, size)

    def from_heads(self, padded: Tensor) -> Tensor:
        """Undo `by_head`."""
        _, heads, _, size = padded.shape
        return padded.view(-1, size).index_select(0, self._order(heads)[1]).view(-1, heads, size)

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        if heads not in self._orders:
            head = torch.arange(heads, device=self.real.device)
            token = self.real.flatten().cumsum(0).view(self.examples, 1, -1) - 1
            slot = (self.example[:, None] * heads + head) * self.longest + self.position[:, None]
            self._orders[heads] = (token * heads + head[:, None]).flatten(), slot.flatten()
        return self._orders[heads]
