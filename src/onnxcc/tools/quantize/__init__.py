"""Post-training quantization: calibrates a float model on data, and writes an int8 QDQ model.

The entry point is `driver.quantize`. `recipe` and `results` load without the compiler.
"""
