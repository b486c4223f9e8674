"""Cut the person out of a video with Robust Video Matting, which carries state between frames.

    python examples/matting.py rvm_mobilenetv3_fp32.onnx frames cutouts

`frames` is a folder of images, such as `ffmpeg -i video.mp4 frames/%05d.png` writes.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import onnxcc


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "frames", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--ratio", type=float, default=0.25, help="the network's inner scale")
    arguments = parser.parse_args()

    model = onnxcc.compile(
        arguments.model, input="src{u8}", layout="src(nchw->nhwc)", scale_values="src[255]"
    )
    # The state starts as zeros. From then on, each output rNo is the next frame's input rNi.
    video = model.with_state({f"r{k}i": f"r{k}o" for k in range(1, 5)})
    arguments.out.mkdir(exist_ok=True)
    for path in sorted(arguments.frames.iterdir()):
        frame = np.asarray(Image.open(path).convert("RGB"))
        outputs = video.run({"src": frame[None], "downsample_ratio": [arguments.ratio]})
        rgba = np.concatenate([outputs["fgr"][0], outputs["pha"][0]]).transpose(1, 2, 0)
        Image.fromarray(np.uint8(rgba * 255 + 0.5)).save(arguments.out / f"{path.stem}.png")


if __name__ == "__main__":
    main()
