"""A build whose caller gives or gets strings, or gets ZipMap's lists of maps."""

from onnxcc.base.arrays import Port
from onnxcc.base.dtypes import Array
from onnxcc.base.labels import Others
from onnxcc.runtime.executable import Executable, Stream


class LabelledExecutable(Executable):
    def _as_written(self, port: Port) -> Port:
        return self.manifest.labels.in_c(port)

    def run(
        self, arrays: list[Array], seconds: Array | None = None, stream: Stream | None = None
    ) -> list[Array]:
        labels = self.manifest.labels
        others: Others = {}
        numbers = [labels.encode(port.name, x, others) for port, x in zip(self.inputs, arrays)]
        results = zip(self.manifest.outputs, super().run(numbers, seconds, stream))
        return [labels.decode(port.name, result, others) for port, result in results]
