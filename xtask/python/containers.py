"""One small model in other containers, and expected.safetensors with its state dict."""

from __future__ import annotations

import joblib
import numpy as np
import torch
from safetensors.torch import save_file
from support import fresh_folder, small_net
from torch.package import PackageExporter

with fresh_folder("containers"):
    model = small_net()
    state = model.state_dict()
    save_file(state, "expected.safetensors")
    torch.save(state, "model.pt")
    for name, resources in ("package.pt", ["model"]), ("two_packaged.pt", ["best", "last"]):
        with PackageExporter(name) as package:
            for resource in resources:
                package.save_pickle("nets", f"{resource}.pkl", model)
    arrays = {key: value.numpy() for key, value in state.items()}
    np.savez("plain.npz", **arrays)
    turned = {key: value.astype(value.dtype.newbyteorder(">"), order="F") for key, value in arrays.items()}
    np.savez_compressed("fortran_big_endian.npz", **turned, name=np.array("small"))
    np.savez("objects.npz", weights=np.array([arrays], dtype=object))
    for name, compression in ("joblib.pkl", 0), ("joblib_zlib.pkl", 3), ("joblib_gzip.pkl", ("gzip", 3)):
        joblib.dump(arrays, name, compress=compression)
