"""Print a model's relative L2 error under torch.autocast, and cast to bfloat16. Runs where PyTorch is installed.

python benchmarks/torch_errors.py NAME BATCHES
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

NETWORKS = {
    "e5_small": (transformers.AutoModel, "intfloat/e5-small-v2"),
    "distilgpt2": (transformers.AutoModelForCausalLM, "distilbert/distilgpt2"),
}


def main(name: str, folder: Path) -> None:
    kind, repository = NETWORKS[name]
    network = kind.from_pretrained(repository, dtype=torch.float32, attn_implementation="eager").eval()
    batches = [{key: torch.from_numpy(x) for key, x in np.load(path).items()} for path in sorted(folder.glob("*.npz"))]

    def outputs() -> Any:
        return torch.cat([network(**batch)[0].double().ravel() for batch in batches])

    with torch.no_grad():
        exact = outputs()
        with torch.autocast("cpu", torch.bfloat16):
            mixed = outputs()
        network.to(torch.bfloat16)
        print(json.dumps([float((found - exact).norm() / exact.norm()) for found in (mixed, outputs())]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
