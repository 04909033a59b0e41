"""Records numpy code as an ONNX graph, in the operators that TensorRT 8.5 parses."""

from spi_calibration.tracing import functions  # noqa: F401  registers the numpy functions
from spi_calibration.tracing.array import TracedArray
from spi_calibration.tracing.builder import GraphBuilder

__all__ = ["GraphBuilder", "TracedArray"]
