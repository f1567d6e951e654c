"""Put a fitted defence to work: on large files, as an ONNX graph, and inside ART."""
