"""`python -m onnxcc` is the command line."""

import sys

from onnxcc.cli import main

sys.exit(main())
