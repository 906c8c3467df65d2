"""Times each kernel in float16 beside its peers: scripts/python tests/bench/kernels [NAME...]"""

import importlib
import sys

import torch
from timing import print_header

NAMES = ["group_norm", "attention", "transformer", "sparse_conv", "convolution"]

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"there is no benchmark {min(unknown)}; choose from {', '.join(NAMES)}")
if not torch.cuda.is_available():
    sys.exit("the kernel benchmarks need a GPU")
print_header()
for name in sys.argv[1:] or NAMES:
    torch.manual_seed(0)
    importlib.import_module(name).run()
