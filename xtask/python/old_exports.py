"""Models as torch 2.6 exports them."""

import exports
import operations
import torch
from support import fresh_folder

with fresh_folder("old_exports"):
    exports.write("old_gpt", exports.TinyGpt(), torch.randint(20, (2, 5)), torch.randint(20, (3, 9)))
    exports.write("old_writes", exports.Writes(), operations.sample(2, 7, 9, 10), operations.sample(3, 6, 11, 13))
