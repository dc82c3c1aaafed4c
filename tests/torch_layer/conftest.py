import torch

torch.set_num_threads(1)  # its idle threads spin, and would starve the other test processes
