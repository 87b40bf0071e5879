import torch

from apexjit.ops.focal_loss import Settings, focal_loss

x = torch.ones(2, 91, dtype=torch.float16, requires_grad=True)
focal_loss(x, torch.tensor([1, -1]), torch.ones(1), Settings(91, 0.25, 2.0, 0.0)).backward()
