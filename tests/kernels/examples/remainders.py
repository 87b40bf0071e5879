import torch

from apexjit.ops.optimizers import remainders
from apexjit.ops.optimizers.updates import Decay, Moments

params, low_bits = [torch.ones(64, dtype=torch.bfloat16)], [torch.zeros(64, dtype=torch.int16)]
grads, exp_avgs, exp_avg_sqs = ([torch.ones(64)] for _ in range(3))
settings = {"lr": 0.1, "moments": Moments.of(1, (0.9, 0.99), 1e-8), "decay": Decay(0.0, 0.1)}
remainders.adam(grads, params, params, exp_avgs, exp_avg_sqs, low_bits, **settings)
