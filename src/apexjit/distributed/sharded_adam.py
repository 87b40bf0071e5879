"""One rank's shard of Adam's state, in each of the forms that it can be kept in."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apexjit.distributed.sharding import Dtypes, Pipeline, ShardedBucket
from apexjit.ops import lists
from apexjit.ops.optimizers import remainders
from apexjit.ops.optimizers.adam import adam
from apexjit.ops.optimizers.updates import Weights

KEYS = PARAM, EXP_AVG, EXP_AVG_SQ = "param", "exp_avg", "exp_avg_sq"

Settings = Mapping[str, Any]  # the keyword arguments of `adam` for one group of parameters


class Storage(NamedTuple):
    masters: bool  # otherwise the model is read at each step
    remainders: bool  # the 16 bits that make a float32 of each bfloat16 parameter
    scaled: bool  # each fragment is stretched to fill its 16-bit dtype's range

    def check(self, dtypes: Dtypes, capturable: bool) -> None:
        wide, half = torch.float32, torch.bfloat16
        if self.remainders and (self.masters or dtypes.state != wide or dtypes.param_sync != half):
            raise RuntimeError(
                "store_param_remainders needs store_params=False, dtype=torch.float32 and "
                "param_sync_dtype=torch.bfloat16."
            )
        if self.scaled and (not self.masters or wide in (dtypes.state, dtypes.param_sync)):
            raise RuntimeError(
                "with_scaled_states needs store_params=True, and 16 bits in both dtype and "
                "param_sync_dtype."
            )
        if capturable and (self.remainders or self.scaled):
            raise RuntimeError("capturable excludes store_param_remainders and with_scaled_states.")


class ShardedState:
    """The state of all buckets. Mappings go by the parameter's id."""

    def __init__(self, storage: Storage, keep_grad_buffers: bool) -> None:
        self._storage, self._keep_grad_buffers = storage, keep_grad_buffers
        self.buckets: list[StateBucket] = []

    def add(self, bucket: ShardedBucket) -> None:
        self.buckets.append(StateBucket(bucket, self._storage))
        if self._keep_grad_buffers:
            bucket.keep_grad_buffer()

    @torch.no_grad()
    def join_params(self) -> None:
        """Move the parameters into one buffer for each dtype, unless they are there."""
        buckets = [state.bucket for state in self.buckets]
        for dtype in {b.dtypes.param_sync for b in buckets if b.param_buffer is None}:
            alike = [bucket for bucket in buckets if bucket.dtypes.param_sync is dtype]
            buffer, start = alike[0].zeros(sum(bucket.size for bucket in alike), dtype), 0
            for bucket in alike:
                bucket.move_params_into(buffer[start : start + bucket.size])
                start += bucket.size

    def step(self, groups: Mapping[int, Settings], skip: Tensor | None, depth: int) -> None:
        """Update each bucket while the one before is being gathered."""
        pipeline = Pipeline(depth)
        for state in self.buckets:
            pipeline.add(state.bucket.start_refresh(partial(state.update, groups, skip)))
        pipeline.drain()
        for state in self.buckets:
            state.note_versions()

    @torch.no_grad()
    def export(self) -> dict[int, dict[str, Tensor]]:
        return {
            id(param): whole
            for state in self.buckets
            for param, whole in zip(state.bucket.params, state.export(), strict=True)
        }

    @torch.no_grad()
    def load(self, states: Mapping[int, Mapping[str, Tensor]]) -> None:
        for state in self.buckets:
            state.load([states[id(param)] for param in state.bucket.params])


class StateBucket:
    def __init__(self, bucket: ShardedBucket, storage: Storage) -> None:
        self.bucket, self.fragments = bucket, bucket.fragments
        self._dtype = bucket.dtypes.state
        self._scaled = storage.scaled and self._dtype is not torch.float32
        self.precision = torch.float32 if self._scaled else self._dtype  # of a checkpoint
        self._shards: dict[str, Tensor] = {}
        self._scales: dict[str, Tensor] = {}
        self.param_remainders_shard: Tensor | None = None
        if storage.masters:
            self._write(PARAM, bucket.shard_of(bucket.params, self.precision))
        elif storage.remainders and bucket.dtypes[::2] == (torch.float32, torch.bfloat16):
            self.param_remainders_shard = bucket.zeros(bucket.shard_size, torch.int16)
        for key in EXP_AVG, EXP_AVG_SQ:
            self._write(key, bucket.zeros(bucket.shard_size, self.precision))
        self.note_versions()

    @property
    def params_shard(self) -> Tensor | None:
        return self._shards.get(PARAM)

    @property
    def exp_avg_shard(self) -> Tensor:
        return self._shards[EXP_AVG]

    @property
    def exp_avg_sq_shard(self) -> Tensor:
        return self._shards[EXP_AVG_SQ]

    def update(self, groups: Mapping[int, Settings], skip: Tensor | None, out: Tensor) -> None:
        """Take a step, and write the new parameters to `out`."""
        bucket, low_bits = self.bucket, self.param_remainders_shard
        assert bucket.grad_shard is not None
        if (edited := self._edited_masters()) is not None:
            self._write(PARAM, edited)
        moments = [self._read(EXP_AVG), self._read(EXP_AVG_SQ)]
        if low_bits is None:
            weights = self._read(PARAM, torch.float32)
        else:
            weights = bucket.shard_of(bucket.params, torch.bfloat16)
        if skip is not None:
            out.copy_(weights)
        shards = [bucket.grad_shard, out, weights, *moments]
        if low_bits is not None:
            shards.append(low_bits)
        for settings, runs in self._runs(groups):
            grads, outs, values, *state = ([shard[run] for run in runs] for shard in shards)
            if low_bits is None:
                adam(grads, Weights(outs, masters=values), *state, **settings, skip=skip)
            else:
                remainders.adam(grads, values, outs, *state, **settings)
        if self._scaled:
            for key, shard in zip(KEYS, (weights, *moments), strict=True):
                self._write(key, shard)

    def _runs(self, groups: Mapping[int, Settings]) -> Iterable[tuple[Settings, list[slice]]]:
        """Each group's stretches of the shard. Neighbours in one group are updated as one."""
        found: dict[int, tuple[Settings, list[slice]]] = {}
        for param, _, _, (start, stop) in self.fragments:
            settings = groups[id(param)]
            runs = found.setdefault(id(settings), (settings, []))[1]
            runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, stop))
        return found.values()

    def export(self) -> list[dict[str, Tensor]]:
        """Each parameter's whole state, on the CPU. Collective."""
        edited = self._edited_masters()
        shards = (
            edited if key == PARAM and edited is not None else self._read(key) for key in KEYS
        )
        columns = [
            [
                view.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for view in self.bucket.gather(shard)
            ]
            for shard in shards
        ]
        return [dict(zip(KEYS, row, strict=True)) for row in zip(*columns, strict=True)]

    def load(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """The reverse of `export`, with no communication."""
        for key in KEYS:
            shard = self.bucket.shard_of([state[key] for state in states], self.precision)
            if key in self._shards:
                self._write(key, shard)
            elif self.param_remainders_shard is not None:
                self.param_remainders_shard.copy_(remainders.split(shard)[1])
        self.note_versions()

    def note_versions(self) -> None:
        self._versions = [fragment.param._version for fragment in self.fragments]

    def _edited_masters(self) -> Tensor | None:
        """New masters, if somebody has loaded weights or changed them in place."""
        versions = [fragment.param._version for fragment in self.fragments]
        if versions == self._versions or PARAM not in self._shards:
            return None
        bucket, wire = self.bucket, self.bucket.dtypes.param_sync
        masters = self._read(PARAM).to(torch.float32, copy=True)
        weights = bucket.pieces(bucket.shard_of(bucket.params, torch.float32))
        # A 16-bit master and its weight are two roundings of one number, which is gone.
        exact = not self._scaled and self._dtype in (torch.float32, wire)
        error = 0 if exact else torch.finfo(self._dtype).eps / 2
        for part, master, weight in zip(
            self.fragments, bucket.pieces(masters), weights, strict=True
        ):
            slack, dtype = master.abs() * error, part.param.dtype
            low, high = (bound.to(wire).to(dtype) for bound in (master - slack, master + slack))
            master.copy_(master.where((low <= weight) & (weight <= high), weight))
        return masters.to(self.precision)

    def _read(self, key: str, model_dtype: torch.dtype | None = None) -> Tensor:
        """The shard itself where it is kept plainly, and otherwise a copy."""
        if key not in self._shards:
            if self.param_remainders_shard is None:
                return self.bucket.shard_of(self.bucket.params, model_dtype or self.precision)
            rounded = self.bucket.shard_of(self.bucket.params, torch.bfloat16)
            return remainders.join(rounded, self.param_remainders_shard)
        if not self._scaled:
            return self._shards[key]
        values = self._shards[key].float()
        torch._foreach_mul_(tuple(self.bucket.pieces(values)), self._scales[key].unbind())
        return values

    def _write(self, key: str, values: Tensor) -> None:
        if self._scaled:
            pieces = tuple(self.bucket.pieces(values))
            scales = lists.max_norms(pieces) / (torch.finfo(self._dtype).max / 2)
            self._scales[key] = scales.clamp_(min=torch.finfo(torch.float32).tiny)
            torch._foreach_div_(pieces, scales.unbind())
        if key in self._shards:
            self._shards[key].copy_(values)  # in place, for the sake of captured graphs
        else:
            self._shards[key] = values.to(self._dtype)
