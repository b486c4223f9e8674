"""onnxruntime's Python interface on onnxcc.

A program changes only its import, to `import onnxcc.session as onnxruntime`. For libraries that
import onnxruntime themselves, call `onnxcc.session.install()`.
"""

# ruff: noqa: F403
from onnxcc.session.environment import *
from onnxcc.session.inference import *
from onnxcc.session.installation import *
from onnxcc.session.settings import *
from onnxcc.session.values import *
