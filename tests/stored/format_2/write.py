"""Wrote the files beside it, with the release at commit fa63d93. They stand for what users have
stored, so they are never written again: a new format gets a folder of its own.

    cd / && PYTHONPATH=$OLD python $THIS_FILE
"""

import pickle
from pathlib import Path

import adbridge

SOURCE = """__constant__ double gain;
__global__ void pick(const double* x, double* y, int at) { y[threadIdx.x] = gain * x[at]; }"""


def main(folder):
    for name, options in {"kernel": {}, "checked_kernel": {"checked": True}}.items():
        kernel = adbridge.kernel(SOURCE, "pick", **options)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(kernel))


if __name__ == "__main__":
    main(Path(__file__).parent)
