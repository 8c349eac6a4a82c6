"""One rank's block of a table's rows, and how it appears in a state dict."""

import dataclasses

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

_MARK = "_hotops_shard"


@dataclasses.dataclass(frozen=True)
class Shard:
    """Splits rows as DTensor's Shard(0) does: equal blocks, the last ones shorter or empty."""

    group: "dist.ProcessGroup"
    table_rows: int

    @property
    def block_rows(self) -> int:
        return -(-self.table_rows // self.group.size())

    @property
    def first(self) -> int:
        return min(self.group.rank() * self.block_rows, self.table_rows)

    @property
    def rows(self) -> int:
        return min(self.block_rows, self.table_rows - self.first)

    def mark(self, table: Tensor) -> None:
        """Records the shard on the parameter, which is all that optimizers and clipping see."""
        setattr(table, _MARK, self)

    def spread(self, block: Tensor) -> Tensor:
        """A DTensor of all ranks' blocks, which shares this one's memory."""
        from torch.distributed import tensor as dtensor  # Slow to import.

        device_type = "cpu" if block.is_meta else block.device.type
        whole = torch.empty(self.table_rows, *block.shape[1:], device="meta")
        return dtensor.DTensor.from_local(
            block.detach(),
            DeviceMesh.from_group(self.group, device_type),
            [dtensor.Shard(0)],
            shape=whole.shape,
            stride=whole.stride(),
        )

    def block_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's rows of a whole tensor, or of a DTensor that is laid out as `spread`'s."""
        from torch.distributed import tensor as dtensor

        if whole.shape[:1] != (self.table_rows,):
            raise ValueError(
                f"expected {name} to have the whole table's {self.table_rows} rows, "
                f"but got shape {list(whole.shape)}"
            )
        if not isinstance(whole, dtensor.DTensor):
            return whole[self.first : self.first + self.rows].clone()
        ranks = dist.get_process_group_ranks(self.group)
        if whole.placements != (dtensor.Shard(0),) or whole.device_mesh.mesh.tolist() != ranks:
            raise ValueError(
                f"expected {name} to be sharded by rows over ranks {ranks}, "
                f"but got {whole.placements} on {whole.device_mesh}"
            )
        return whole.to_local()

    def draw_normal(self, block: Tensor) -> None:
        """Ranks with one seed get different rows, and their generators stay in step."""
        if not block.is_meta:
            seed = int(torch.randint(2**62, (), device="cpu")) + self.group.rank()
            torch.nn.init.normal_(block, generator=torch.Generator(block.device).manual_seed(seed))


def shard_of(table: Tensor) -> Shard | None:
    return getattr(table, _MARK, None)
