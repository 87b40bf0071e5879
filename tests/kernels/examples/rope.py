import torch

from apexjit.ops import rope

packed = torch.ones(4, 2, 96, dtype=torch.bfloat16)
rope.rotate(packed, rope.for_packed(packed, torch.tensor([0, 4]), torch.ones(4, 1, 1, 64)))
image, tables = torch.ones(1, 4, 1, 64), [torch.ones(1, 2, 1, 32)] * 4
rope.rotate(image, rope.for_images(image, 2, 2, *tables), transposed=True)
