"""Runs a .tflite file on Arm NN's reference backend. It needs Debian's own Python.

/usr/bin/python3 run_armnn.py MODEL.tflite INPUTS.npz OUTPUTS.npz
"""

import sys

import numpy as np
import pyarmnn as armnn


def main(model, inputs, outputs):
    parser = armnn.ITfLiteParser()
    network = parser.CreateNetworkFromBinaryFile(model)
    runtime = armnn.IRuntime(armnn.CreationOptions())
    backends, settings = [armnn.BackendId("CpuRef")], armnn.OptimizerOptions()
    optimized, _ = armnn.Optimize(network, backends, runtime.GetDeviceSpec(), settings)
    number, _ = runtime.LoadNetwork(optimized)
    feed, names = dict(np.load(inputs)), parser.GetSubgraphOutputTensorNames(0)
    bindings = [parser.GetNetworkInputBindingInfo(0, name) for name in feed]
    given = armnn.make_input_tensors(bindings, list(feed.values()))
    made = armnn.make_output_tensors([parser.GetNetworkOutputBindingInfo(0, n) for n in names])
    runtime.EnqueueWorkload(number, given, made)
    np.savez(outputs, **dict(zip(names, armnn.workload_tensors_to_ndarray(made))))


if __name__ == "__main__":
    main(*sys.argv[1:])
