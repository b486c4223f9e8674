"""Weights that ship as small as the model's file, and are packed for the kernels at start-up.

No layout is written down here. `layouts` asks each kernel's own packing where it puts each weight,
`loop_nests` folds the answer into a few loops, and the one C function in `pack.c.in` runs those.
"""

from onnxcc.tools.export.compact.archive import Archive, CompactChooser, quantization_scales

__all__ = ["Archive", "CompactChooser", "quantization_scales"]
