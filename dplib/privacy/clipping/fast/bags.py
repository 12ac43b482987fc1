"""The gradient of a table whose rows are summed in bags, without a vector for each member.

Shapes: U units, T bags in a unit, L members in a bag, and a table of M rows and N columns.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dplib.privacy.clipping.fast.factors import Factors


@dataclass
class Bags(Factors):
    """gradient[u, left[u, k]] += sum over t of scales[u, t, k] * right[u, t].

    An id has one place k in its unit, and the spare places have scales of zero. Scales that cancel
    have then done so before the norm is taken.
    """

    scales: Tensor = field(kw_only=True)  # (U, T, T * L)

    @classmethod
    def of(cls, ids: Tensor, scales: Tensor, grad: Tensor, height: int) -> "Bags":
        """Take the members' (U, T, L) ids and scales, and the bags' (U, T, N) gradients."""
        ordered, order = ids.flatten(1).sort()
        places = torch.empty_like(order).scatter_(1, order, torch.searchsorted(ordered, ordered))
        merged = scales.new_zeros(*ids.shape[:2], ordered.shape[1])
        merged.scatter_add_(2, places.view(ids.shape), scales)
        return cls(ordered, grad, height, scales=merged)

    def is_smaller_than_the_table(self) -> bool:
        return 2 * self.left.shape[1] < self.height or self.right.shape[1] == 1

    def __getitem__(self, units: Tensor | slice) -> "Bags":
        parts = {key: getattr(self, key)[units] for key in ("left", "right", "scales")}
        return replace(self, **parts)

    def to(self, dtype: torch.dtype) -> "Bags":
        return replace(self, right=self.right.to(dtype), scales=self.scales.to(dtype))

    def plain(self) -> Factors:
        return Factors(self.left, torch.bmm(self.scales.mT, self.right), self.height)

    def left_gram(self) -> Tensor:
        return torch.bmm(self.scales, self.scales.mT)

    def instantiate(self) -> Tensor:
        return self.plain().instantiate()

    def add_to(self, total: Tensor, weights: Tensor) -> None:
        weighted = replace(self, right=weights.reshape(-1, 1, 1) * self.right)
        # On a GPU, a sparse product would make the host wait.
        if self.right.shape[1] > 1 or not total.is_cpu:
            total.index_add_(0, self.left.flatten(), weighted.plain().right.flatten(0, 1))
            return
        units = torch.arange(len(self.left), device="cpu")[:, None].expand_as(self.left)
        places, shape = torch.stack([self.left, units]).flatten(1), (self.height, len(units))
        scales = torch.sparse_coo_tensor(
            places, self.scales.flatten(), shape, check_invariants=False
        )
        total.addmm_(scales, weighted.right[:, 0])
