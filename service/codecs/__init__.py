"""Request and response bodies: JSON, Arrow and the Open Inference Protocol."""
