"""Calibrates a float model on data, and writes it with QuantizeLinear and DequantizeLinear.

The entry is `quantizing.quantize`. `recipe` and `findings` load without the compiler.
"""
