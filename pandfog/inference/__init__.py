"""Running a network: bundles, preprocessing, slabs and ONNX Runtime."""
