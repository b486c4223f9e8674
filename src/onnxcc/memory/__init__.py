"""Places the buffers of a Program in one arena, for every size at once."""

from onnxcc.memory.placement import Placement, place

__all__ = ["Placement", "place"]
