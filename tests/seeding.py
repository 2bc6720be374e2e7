"""Makes a test draw the same weights and numbers in every run, whatever ran before it."""

import random

import numpy as np
import torch


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
