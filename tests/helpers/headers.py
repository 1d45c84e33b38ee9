"""Model files that hold only a header. The rest is a hole, which takes no disk."""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import torch

_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def write_header(path, tensors):
    """Each of `tensors` is a tensor, which may be on the meta device, or the shape of one in bf16."""
    header, end = {}, 0
    for name, given in tensors.items():
        tensor = given if torch.is_tensor(given) else torch.empty(given, dtype=torch.bfloat16, device="meta")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        if sys.platform == "win32":  # NTFS leaves holes only in a marked file, and `truncate` would fill them
            subprocess.run(["fsutil", "sparse", "setflag", path], capture_output=True, check=False)
        if end:
            stream.seek(end - 1, os.SEEK_CUR)
            stream.write(b"\0")
