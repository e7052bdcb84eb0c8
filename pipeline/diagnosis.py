"""The checks of `onecard doctor` that need torch: `python -m onecard.pipeline.diagnosis [cuda|cpu]`.

Each finding is printed as a line of JSON once it is made, since the next check may crash the process.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from subprocess import CalledProcessError

from onecard.pipeline.protocol import Card

FAULTS = AssertionError, AttributeError, CalledProcessError, ImportError, OSError, RuntimeError
"""How these libraries tell of a broken installation."""
NF4_ERROR = 0.2
"""Of a product, relative to its size. NF4's own rounding comes to about half of this."""


def has_bf16(device: str) -> bool:
    import torch

    if device != "cuda":
        return False
    return Card(device="cuda", name="", budget_bytes=0, capability=torch.cuda.get_device_capability()).has_bf16


def try_torch(device: str) -> str:
    import torch

    ones = torch.ones(8, 8, device=device)
    if (ones @ ones).sum().item() != 8**3:
        raise RuntimeError("a matrix product came out wrong")
    where = f"the GPU, with CUDA {torch.version.cuda}" if device == "cuda" else "the CPU"
    return f"torch {torch.__version__} computes on {where}."


def try_bitsandbytes(device: str) -> str:
    import bitsandbytes
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    dtype = torch.bfloat16 if has_bf16(device) else torch.float16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    weight, inputs = torch.randn(2, 256, 256, device=device, dtype=dtype)
    restored = dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
    exact = (inputs @ weight.T).float()
    error = float(((inputs @ restored.T).float() - exact).norm() / exact.norm())
    if not error < NF4_ERROR:
        raise RuntimeError(f"a product with an NF4 matrix is off by {error:.0%}")
    return (
        f"bitsandbytes {bitsandbytes.__version__} quantises a matrix to NF4, and a product with it is as it should be."
    )


def try_triton(_: str) -> str:
    import triton

    triton.runtime.driver.active.get_current_target()  # Compiles a C module the first time.
    return f"Triton {triton.__version__} can build the decode kernels."


@dataclass(frozen=True)
class Trial:
    subject: str
    run: Callable[[str], str]
    remedy: str
    failure: str = "problem"

    def report(self, device: str) -> bool:
        """Whether it passed."""
        try:
            with redirect_stdout(sys.stderr):
                finding = {"level": "ok", "message": self.run(device)}
        except FAULTS as error:
            cause = str(error).strip().partition("\n")[0]
            finding = {"level": self.failure, "message": f"{type(error).__name__}: {cause}", "remedy": self.remedy}
        print(json.dumps({"subject": self.subject} | finding), flush=True)
        return finding["level"] == "ok"


TORCH = Trial(
    "torch",
    try_torch,
    "Install a build of torch for this card, and for a CUDA no newer than `nvidia-smi` shows; or update the driver.",
)
BITSANDBYTES = Trial(
    "bitsandbytes",
    try_bitsandbytes,
    "Run `python -m bitsandbytes` for the details, and install a release that has a library for torch's CUDA.",
)
TRITON = Trial(
    "Triton",
    try_triton,
    "Rollouts work without it, more slowly. Install triton, a C compiler and Python's headers (gcc and python3-dev).",
    failure="warning",
)


def main() -> None:
    parser = argparse.ArgumentParser(description="Try torch, bitsandbytes and Triton on a device.")
    parser.add_argument("device", nargs="?", choices=("cuda", "cpu"), default="cuda")
    device = parser.parse_args().device
    if TORCH.report(device):
        BITSANDBYTES.report(device)
        if has_bf16(device):
            TRITON.report(device)


if __name__ == "__main__":
    main()
